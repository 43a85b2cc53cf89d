#!/usr/bin/env bash
# Collapse during training, with 5% replay: Figures 3, 12 to 14 and 16.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS" buffer_percent=5
