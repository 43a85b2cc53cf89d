#!/usr/bin/env bash
# All of the paper's experiments on one preset, and one report with a verdict on each claim.
#
# FULL=1           the paper's own grids, in place of the fewest runs that test its claims
# EXPERIMENTS=...  only these of the cases below, such as "no_replay buffer_size"
# BOTTLENECK=N     the bottleneck's width, 10 by default; it must be below the
#                  number of classes minus one
set -euo pipefail
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash"

if [[ -n ${FULL:-} ]]; then
  buffers=${BUFFERS/=0,/=} ablated=$SCENARIOS heads=scenario=cil,til
  usual=$buffers decayed=$BUFFERS decays=optim_wd=0,0.0001,0.001
else
  buffers=buffer_percent=1,5,100 ablated=scenario=cil heads=scenario=cil
  usual=buffer_percent=5 decayed=buffer_percent=5 decays=optim_wd=0
fi

all="no_replay buffer_size weight_decay head_init bottleneck"
[[ "$preset ${further[*]-}" != *@(cub200|cifar100-vit|timm:)* ]] || all+=" pretraining"
[[ ! -e $(dirname "$0")/../mammoth/datasets/nc_register.py ]] || all+=" other_methods"

# Every run gets the probe on all classes, so that the experiments share their common runs.
grid() {
  runs_despite_failures --readouts probe_all --grid "$PROBE" "$SEEDS" "$@"
}

for name in ${EXPERIMENTS:-$all}; do
  case $name in
    no_replay) grid "$SCENARIOS" buffer_percent=0 track_population=on ;;
    buffer_size)
      grid scenario=cil "$buffers"
      grid scenario=til,dil "$usual"
      ;;
    weight_decay) grid "$ablated" "$decayed" "$decays" ;;
    head_init) grid "$heads" buffer_percent=5 head_init=norm_matched ;;
    bottleneck) grid "$ablated" buffer_percent=5 "bottleneck_dim=${BOTTLENECK:-10}" ;;
    pretraining) grid scenario=cil buffer_percent=5 weights=pretrained,scratch ;;
    other_methods) grid model=der,fdr,icarl "$ablated" "$usual" --host mammoth ;;
    *)
      echo "$0: $name is not an experiment; choose from $all" >&2
      exit 2
      ;;
  esac
done
report
exit "$status"
