#!/usr/bin/env bash
# Pretrained against from scratch: Figure 7. Needs a timm backbone, as cub200 has.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --grid "$PROBE" "$SEEDS" weights=pretrained,scratch
