#!/usr/bin/env bash
# Forgetting against the buffer's size: Figures 1, 2, 6, 10 and 15.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS" "$BUFFERS"
