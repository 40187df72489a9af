# The tools that validate the files in collector/. A test is skipped if its tool is missing.
install_grafana_schema() {
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix .envs/grafana-schema \
    @grafana/schema@13.2.3 typescript@7.1.2
}

install_kubernetes_schema() {
  create_venv .envs/kubernetes-schema
  uv pip install --python .envs/kubernetes-schema kubernetes-validate==1.37.0
}

install_container_clients() {
  micromamba create -y -q -p "$PWD/.envs/container-clients" -c conda-forge \
    docker-compose kubernetes-client >/dev/null
}

run_once kubernetes-schema install_kubernetes_schema
if command -v npm >/dev/null; then
  run_once grafana-schema install_grafana_schema
fi
if command -v micromamba >/dev/null; then
  run_once container-clients install_container_clients
fi
