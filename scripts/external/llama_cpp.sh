# llama-cpp-python and llama.cpp's programs, from conda-forge: building them takes a quarter of an
# hour. Without micromamba, their tests are skipped.
install_llama_cpp() {
  rm -rf .envs/llama-cpp
  micromamba create --yes --quiet --prefix "$PWD/.envs/llama-cpp" --override-channels \
    --channel conda-forge python=3.12 llama-cpp-python 'llama.cpp=*=cpu*' >/dev/null
  uv pip install --python .envs/llama-cpp/bin/python --editable .
}

if command -v micromamba >/dev/null; then
  run_once llama-cpp install_llama_cpp
fi
