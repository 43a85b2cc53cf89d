#!/usr/bin/env bash
# Fewer dimensions than classes: Figure 8 and Table 4. The paper's is cifar100-bottleneck.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" "$SCENARIOS" bottleneck_dim=10,none
