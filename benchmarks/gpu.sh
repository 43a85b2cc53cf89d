#!/usr/bin/env bash
# The GPU tests and benchmarks. Needs ./run.sh setup first, and downloads nothing.
# Usage: benchmarks/gpu.sh [PART ...]. Each part is stopped within ten minutes.
#
# tests   the tests that need a GPU
# steps   a step of stock ER against ours
# run     a CIFAR-100 run's time and measuring's share of it, projected from a shortened run
# probe   the converged probe, and the statistics against their forward passes
# whole   as run, but at full length and with no limit; only if it is named
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}

for part in "$@"; do
  if [[ $part != @(tests|steps|run|probe|whole) ]]; then
    echo "$part is not a part; choose from tests, steps, run, probe and whole" >&2
    exit 2
  fi
done
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "torch sees no GPU here. On a CPU, run: python -m benchmarks" >&2
  exit 2
fi

[[ $# -gt 0 ]] || set -- tests steps run probe
benchmark=(-m benchmarks --device cuda)
status=0
for part in "$@"; do  # one that fails doesn't stop the others
  limit=570
  case $part in
    tests) words=(-m pytest -q -m gpu) ;;
    steps) words=("${benchmark[@]}" --rounds 2 resnet18 mlp) ;;
    run) words=("${benchmark[@]}" run) ;;
    probe) words=("${benchmark[@]}" --rounds 1 monitor probe) ;;
    whole) words=("${benchmark[@]}" --whole run) limit=0 ;;
  esac
  timeout "$limit" "$python" "${words[@]}" || {
    status=$?
    [[ $status -ne 124 ]] || echo "Out of time. Without a limit: $python ${words[*]}" >&2
  }
done
exit "$status"
