#!/usr/bin/env bash
# er_keep against er_nc and Mammoth's methods, in CIL. Needs the Mammoth checkout.
# The figure is report/accuracy.png. The flags were chosen in benchmarks/replay/search.csv,
# on cifar100-cpu: search them again for another preset.
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

method() {
  local buffers=$1
  shift
  runs --nc_every 0 "$@" --grid "$PROBE" "$SEEDS" scenario=cil "buffer_percent=$buffers"
}

method 0,1,5,20,100 --model er_keep
method 0,1,5,20,100 --model er_keep --recipe 1
method 0,1,5,20,100 --model er_nc --corrected_head on
# These add as many replayed images as they load, and derpp twice as many.
method 1,5 --host mammoth --model er --batch_size 32
method 1,5 --host mammoth --model er_ace --batch_size 32
method 1,5 --host mammoth --model derpp --batch_size 32 --lr 0.1 --alpha 1 --beta 0.5
method 1,5 --host mammoth --model icarl --lr 2
method 1,5 --host mammoth --model bic
report
