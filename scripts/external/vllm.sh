# vLLM without its GPU libraries, on Python 3.14, the newest for which it has a build. Its frontend
# and scheduler run for real; tests/utils/vllm_stub.py replaces the forward pass.
install_vllm() {
  local gpu_only='^(torch|nvidia|PyNv|flashinfer|tilelang|nvtx|fastsafetensors|instanttensor'
  gpu_only+='|quack|tokenspeed|humming|xgrammar|compressed-tensors)|extra =='
  create_venv .envs/vllm "$(find_python 3.14)"
  install_into .envs/vllm --no-deps vllm==0.36.0 xgrammar==0.2.9 compressed-tensors==0.20.1
  .envs/vllm/bin/python -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' |
    grep -Ev "$gpu_only" >.envs/vllm/requirements.txt
  # vLLM's own pins take precedence over constraints.txt, except for torch.
  uv pip install --python .envs/vllm --requirement .envs/vllm/requirements.txt --editable . \
    "$(grep '^torch==' constraints.txt)" hypothesis loguru pytest pytest-timeout
}

if [ "$(uname)" = Linux ]; then
  run_once vllm install_vllm
fi
