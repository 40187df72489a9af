# Sourced by the other scripts: changes to the repository root and creates .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=${PYTHON:-python3}
# pyenv fails every command in this directory if it lacks the version in .python-version.
"$python" -c '' 2>/dev/null || python=$(cd / && "$python" -c 'import sys; print(sys.executable)')
"$python" -c '
import sys
if sys.version_info < (3, 12):
    sys.exit("otel-llmstats needs Python 3.12 or later, and %s is %d.%d: set PYTHON to a newer one"
             % (sys.executable, *sys.version_info[:2]))'

# huggingface_hub's HTTP client passes this timeout to epoll, which overflows above 24 days.
if [[ ${HF_HUB_ETAG_TIMEOUT-} =~ ^[0-9]{7,}$ ]]; then
  export HF_HUB_ETAG_TIMEOUT=86400
fi

# uv installs no bytecode, so with this variable every process would compile torch again.
unset PYTHONDONTWRITEBYTECODE

# run_once NAME COMMAND...: runs the command, unless it has succeeded with the same requirements.
run_once() {
  local stamp=".envs/$1.done" checksum
  shift
  checksum=$({ echo "$*"; declare -f "$1" || true; cat pyproject.toml constraints.txt; } | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$checksum" ]; then
    echo "Setting up $(basename "$stamp" .done)..." >&2
    "$@"
    mkdir -p .envs
    echo "$checksum" >"$stamp"
  fi
}

# uv links files from its cache, so all environments share one copy of torch.
install_uv() {
  "$python" -m venv .envs/uv
  .envs/uv/bin/python -m pip install -qq --constraint constraints.txt uv
}

uv() { .envs/uv/bin/uv --quiet "$@"; }

# create_venv DIRECTORY [PYTHON]
create_venv() {
  uv venv --clear --no-python-downloads --python "${2:-.venv/bin/python}" "$1"
}

# install_into DIRECTORY ARGUMENT...
install_into() {
  uv pip install --python "$1" --constraint constraints.txt "${@:2}"
}

# find_python VERSION: prints the interpreter's path. micromamba provides a missing one.
find_python() {
  local print_path='import sys; print(sys.executable)' prefix=$PWD/.envs/interpreter-$1
  "python$1" -c "$print_path" 2>/dev/null && return
  PYENV_VERSION=$1 "python$1" -c "$print_path" 2>/dev/null && return
  if [ ! -x "$prefix/bin/python" ] && ! micromamba create --yes --quiet --prefix "$prefix" \
    --override-channels --channel conda-forge "python=$1" >/dev/null; then
    echo "scripts/test --all needs Python $1: install it, or micromamba" >&2
    return 1
  fi
  echo "$prefix/bin/python"
}

install_test_tools() {
  run_once tools install_into .venv --group dev --editable '.[transformers,bench]'
}

run_once uv install_uv
if [ ! -x .venv/bin/python ]; then
  find .envs -maxdepth 1 -name '*.done' ! -name uv.done -delete
  create_venv .venv "$("$python" -c 'import sys; print(sys.executable)')"
fi
run_once package install_into .venv --editable '.[transformers]'
