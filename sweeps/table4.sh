#!/usr/bin/env bash
# The paper's Table 4: three scenarios and three seeds of cifar100-bottleneck, then the report.
# Usage: sweeps/table4.sh [further flags]
#
# MINUTES=10   stop within this time, with status 75. The same command then resumes
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash" cifar100-bottleneck "$@"

if [[ -z ${MINUTES:-} ]]; then
  sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS"
  exit
fi
if [[ ! $MINUTES =~ ^[1-9][0-9]*$ ]]; then
  echo "$0: MINUTES=$MINUTES is not a whole number of minutes, such as 10" >&2
  exit 2
fi

# A stop loses the steps since the last checkpoint, so they come more often than by default.
status=0
timeout --foreground --kill-after 10 $((60 * MINUTES - 15)) \
  "$command" sweep --out "$out" ${summaries:+"$summaries"} --preset "$preset" --checkpoint_every 15 \
  --grid "$PROBE" "$SEEDS" "$SCENARIOS" "$@" || status=$?
# The report needs time too, so a call that has used half of its time leaves it to the next.
if ((status == 124 || status == 137 || (status == 0 && SECONDS > 30 * MINUTES))); then
  echo "The time limit is reached. Run the same command to resume." >&2
  exit 75
fi
((status == 0)) || exit "$status"
report
