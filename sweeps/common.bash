# shellcheck shell=bash
# Shared by the sweep scripts. Usage: sweeps/NAME.sh PRESET [further flags]
#
# Runs go to $OUT, by default runs/PRESET, so that the sweeps of one preset share their common
# runs and one report. A further flag or --grid axis replaces the script's axis of that name.
#
# SUMMARIES=DIR keeps a small file for each finished run there, and skips the runs that have one.

# shellcheck disable=SC2034  # the scripts that source this file use these
{
  PROBE=probe=paper # the sweeps that test the paper measure as it does
  SEEDS=seed=1000,2000,3000
  SCENARIOS=scenario=cil,til,dil
  BUFFERS=buffer_percent=0,1,2,3,4,5,6,8,10,100
}

if [[ $# -lt 1 || $1 == -* ]]; then
  echo "usage: $0 PRESET [further flags], such as: $0 cifar100-cpu --jobs 2" >&2
  exit 2
fi
preset=$1
shift
further=("$@")

out=${OUT:-runs/$preset}
command=nc-extension
command -v "$command" >/dev/null || command=$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/$command

summaries=${SUMMARIES:+--summaries=$SUMMARIES}

runs() {
  "$command" sweep --out "$out" ${summaries:+"$summaries"} --preset "$preset" \
    "$@" ${further[@]+"${further[@]}"}
}

# A failed run is named by its sweep, and stops neither later sweeps nor the report.
status=0
runs_despite_failures() {
  runs "$@" || status=$?
  ((status <= 1)) || exit "$status"
}

report() {
  [[ " ${further[*]-} " == *" --dry_run "* ]] || "$command" report "$out" ${summaries:+"$summaries"}
}

sweep() {
  runs "$@"
  report
}
