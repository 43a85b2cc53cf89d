#!/usr/bin/env bash
# Separability and norms under weight decay: Figures 5, 9, 20 and 21.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS" "$BUFFERS" optim_wd=0,0.0001,0.001
