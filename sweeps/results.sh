#!/usr/bin/env bash
# The runs behind docs/results.md, and their report. Usage: sweeps/results.sh [further flags]
#
# STUDIES=...        only these of the cases below, such as "digits table4"
# SUMMARIES=results  skip the runs whose summaries the repository holds, and add the new ones
set -euo pipefail
export OUT=${OUT:-runs/results}
# shellcheck source=sweeps/common.bash
source "$(dirname "$0")/common.bash" cifar100-collapse "$@"

FIVE_SEEDS=$SEEDS,4000,5000
TEN_SEEDS=$FIVE_SEEDS,6000,7000,8000,9000,10000

grid() {
  # The number of threads sets the order of float sums.
  runs_despite_failures --threads 1 "$@" --grid "$PROBE"
}

# Usage: replay SEEDS BOTTLENECK [flags]
replay() {
  local shared=(--nc_every 250 --readouts probe_all "${@:3}" --grid "$1")
  grid "${shared[@]}" "$SCENARIOS" buffer_percent=0 track_population=on
  grid "${shared[@]}" "$SCENARIOS" buffer_percent=5,100
  for ablation in optim_wd=0 head_init=norm_matched "bottleneck_dim=$2"; do
    grid "${shared[@]}" buffer_percent=5 "$ablation"
  done
}

stock() {
  grid --host mammoth --n_iters 990 --nc_every 0 "$@"
}

all="collapse digits centring pretraining table4"
[[ ! -e $(dirname "$0")/../mammoth/datasets/nc_register.py ]] || all+=" rates other_methods"

for study in ${STUDIES:-$all}; do
  preset=cifar100-collapse
  case $study in
    collapse) replay "$FIVE_SEEDS" 10 --nc_samples 50 ;;
    digits)
      preset=digits-collapse
      replay "$TEN_SEEDS" 3
      ;;
    centring)
      for preset in cifar100-collapse digits-collapse; do
        grid --nc_every 0 --grid "$SEEDS" scenario=cil,dil buffer_percent=0
      done
      ;;
    rates)
      stock --holdout 10 --grid seed=1 model=der lr=0.03,0.1,0.3,1,3
      stock --holdout 10 --grid seed=1 model=fdr lr=0.01,0.03,0.1,0.3
      stock --holdout 10 --grid seed=1 model=icarl lr=0.1,0.5,2
      ;;
    other_methods)
      stock --grid "$SEEDS" model=der lr=1
      stock --grid "$SEEDS" model=fdr lr=0.03
      stock --grid "$SEEDS" model=icarl lr=0.5
      ;;
    pretraining)
      preset=cifar100-finetune
      one_task=(--n_classes 5 --n_tasks 1 --nc_every 0)
      grid --n_iters 150 "${one_task[@]}" --holdout 10 --grid seed=1 lr=0.03,0.1,0.3,1
      grid --n_iters 150 --nc_every 50 --nc_samples 50 --grid "$SEEDS" weights=pretrained,scratch
      ;;
    table4)
      preset=cifar100-bottleneck-cpu
      grid --nc_every 1000 --nc_samples 50 --readouts probe_authors --grid seed=1000 "$SCENARIOS"
      ;;
    *)
      echo "$0: $study is not a study; choose from $all" >&2
      exit 2
      ;;
  esac
done
report
exit "$status"
