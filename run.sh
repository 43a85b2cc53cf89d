#!/usr/bin/env bash
# ./run.sh [--out DIR]   set up, compare two methods on the digits, and write their report
# ./run.sh test [...]    the tests; further arguments go to pytest
# ./run.sh setup         only make .venv, and register the extension with Mammoth
set -euo pipefail
cd "$(dirname "$0")"

install() {
  # The stamp is written last, so an interrupted install is tried again.
  cat pyproject.toml requirements.txt | cmp -s - .venv/installed && return
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Python 3.11 or newer is needed; name one with PYTHON=python3.12 ./run.sh" >&2
    exit 2
  fi
  echo "Installing into .venv. The first time, this takes a few minutes." >&2
  [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
  # A torch that is already there may have been chosen to suit a GPU's driver, so it is pinned.
  .venv/bin/pip list --format=freeze --disable-pip-version-check |
    { grep -E '^torch(vision)?==' || true; } >.venv/kept
  if ! .venv/bin/pip install --quiet -r requirements.txt -c .venv/kept; then
    [[ ! -s .venv/kept ]] || echo "If pip names a conflict with $(xargs <.venv/kept), which" \
      "this script never replaces: install a newer pair into .venv, or delete .venv." >&2
    exit 1
  fi
  cat pyproject.toml requirements.txt >.venv/installed
}

register() {
  if [[ ! -f mammoth/main.py ]]; then
    echo "Mammoth is optional and not checked out. To get it: git submodule update --init --checkout" >&2
    return
  fi
  local patch=$PWD/patches/register-nc-extension.patch
  git -C mammoth apply --reverse --check "$patch" 2>/dev/null && return
  rm -f mammoth/datasets/nc_register.py # the patch's own file, from another version
  git -C mammoth apply "$patch"
}

action=demo
if [[ $# -gt 0 && $1 != --out* ]]; then
  action=$1
  shift
fi
if [[ $action != demo && $action != test && $action != setup ]]; then
  echo "usage: ./run.sh [--out DIR] | ./run.sh test [pytest arguments] | ./run.sh setup" >&2
  exit 2
fi

install
register
case $action in
  demo) exec .venv/bin/nc-extension demo "$@" ;;
  test) exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile "$@" ;;
  setup) echo "Ready. Activate the environment with: source .venv/bin/activate" ;;
esac
