# An OTLP receiver written by others. It pins an old opentelemetry-proto, so it has its own venv.
install_receiver() {
  create_venv .envs/receiver "$(find_python 3.14)"
  uv pip install --python .envs/receiver ddapm-test-agent==1.69.1
}

run_once receiver install_receiver
