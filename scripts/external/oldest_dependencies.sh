# The floor of each dependency, OpenTelemetry SDK 1.28 among them, on the oldest Python.
install_oldest_dependencies() {
  create_venv .envs/oldest-dependencies "$(find_python 3.12)"
  local install=(uv pip install --python .envs/oldest-dependencies)
  "${install[@]}" --resolution lowest-direct --editable .
  "${install[@]}" hypothesis numpy pytest pytest-timeout trustme opentelemetry-sdk==1.28.0 \
    opentelemetry-exporter-otlp==1.28.0 opentelemetry-instrumentation==0.49b0
}

run_once oldest-dependencies install_oldest_dependencies
