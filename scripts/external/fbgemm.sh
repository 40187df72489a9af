# FBGEMM 1.9 links against torch 2.14 and has no build for Python 3.15, so it has its own venv.
install_fbgemm() {
  create_venv .envs/fbgemm "$(find_python 3.14)"
  uv pip install --python .envs/fbgemm --editable . fbgemm-gpu-cpu==1.9.0 torch==2.14.1 numpy
}

if [ "$(uname)" = Linux ]; then
  run_once fbgemm install_fbgemm
fi
