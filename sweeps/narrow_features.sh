#!/usr/bin/env bash
# The corrected head beside the trained one, with 2, 10 and all of the features.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --corrected_head on --nc_every 0 \
  --grid "$SEEDS" "$SCENARIOS" bottleneck_dim=2,10,none buffer_percent=0,1,5,100
