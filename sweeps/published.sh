#!/usr/bin/env bash
# SimpleCIL's and RanPAC's CIFAR-100 results, then a table of our values beside the published ones.
# Usage: sweeps/published.sh [further flags]
#
# SIMPLECIL_TASKS=4   stop SimpleCIL after this many of its 20 tasks, which spares their features
set -euo pipefail
export OUT=${OUT:-runs/published}
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash" cifar100-simplecil "$@"

if [[ ! ${SIMPLECIL_TASKS:-20} =~ ^([1-9]|1[0-9]|20)$ ]]; then
  echo "$0: SIMPLECIL_TASKS=$SIMPLECIL_TASKS is not a number of tasks from 1 to 20" >&2
  exit 2
elif ((${SIMPLECIL_TASKS:-20} < 20)); then
  runs --n_tasks "$SIMPLECIL_TASKS" --n_classes $((5 * SIMPLECIL_TASKS))
else
  runs
fi

preset=cifar100-ranpac
sweep --readouts ncm,ridge,gaussian
