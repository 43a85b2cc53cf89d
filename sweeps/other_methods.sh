#!/usr/bin/env bash
# Mammoth's own DER, FDR and iCaRL: Figure 11. Needs the Mammoth checkout.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

sweep --host mammoth --grid "$PROBE" "$SEEDS" model=der,fdr,icarl "$SCENARIOS" "$BUFFERS"
