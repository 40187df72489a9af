# The dependencies of `transformers serve`, and the oldest supported transformers, which tests put
# ahead of the newest on the path.
install_oldest_transformers() {
  rm -rf .envs/oldest-transformers
  uv pip install --python .venv --no-deps --target .envs/oldest-transformers \
    'transformers==4.57.*' 'huggingface-hub<1' 'tokenizers==0.22.*'
}

run_once serving install_into .venv 'transformers[serving]'
run_once oldest-transformers install_oldest_transformers
