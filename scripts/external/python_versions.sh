# The oldest and the newest Python that the package supports, each in an environment of its own.
other_python_versions=(3.12 3.15)

install_python_environment() {
  local interpreter
  interpreter=$(find_python "$1")
  create_venv ".envs/python-$1" "$interpreter"
  install_into ".envs/python-$1" --group dev --editable '.[transformers,bench]'
}

for version in "${other_python_versions[@]}"; do
  run_once "python-$version" install_python_environment "$version"
done
