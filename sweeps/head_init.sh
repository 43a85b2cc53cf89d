#!/usr/bin/env bash
# Norm-matched head initialisation: Figure 9. It has no effect in DIL.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" scenario=cil,til head_init=default,norm_matched
