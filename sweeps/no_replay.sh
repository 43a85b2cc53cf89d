#!/usr/bin/env bash
# Forgotten data as out-of-distribution data: Figures 4, 17 to 19 and 22 to 24.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS" buffer_percent=0 track_population=on
