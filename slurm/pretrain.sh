#!/usr/bin/env bash
# sbatch -N NODES slurm/pretrain.sh run.dir=DIR OVERRIDE...
#
# Carries a run through time limits, pre-emption, crashes and hangs. See docs/slurm.md.
#SBATCH --job-name=k3mega --output=k3mega-%j.out --open-mode=append --exclusive --mem=0 --requeue
set -uo pipefail
# A job runs a copy of this file, so ask SLURM where the original is.
scripts=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/[a-z]*\.sh.*|\1|p' | head -1)
# shellcheck source=slurm/common.sh
source "$scripts/common.sh"

# Signals are for the tasks. This script only passes them on, and then looks at what became of the run.
trap 'scancel --signal=USR1 "$this_job"' USR1
trap : TERM

# Any status but 2 comes from the node or the container, so the next node gets a try.
for node in $(head -3 <<<"$nodes"); do
    run_dir=$(on_node "$node" train --check "$ranks" "$@")
    status=$?
    ((status == 0 || status == 2)) && break
done
((status == 0)) || exit "$status"
run_dir=$(tail -1 <<<"$run_dir")
# Kept by job, so that a second job that is refused the run's folder cannot disturb the first.
export K3_ATTEMPT=$run_dir/slurm/$this_job.${SLURM_RESTART_COUNT:-0}
mkdir -p "$K3_ATTEMPT" || exit 2

# A job that reaches its time limit cannot requeue itself, so this script gives up on the tasks just before.
last_moment=
[[ $(job_field TimeLimit) == UNLIMITED ]] || last_moment=$(($(date -d "$(job_field EndTime)" +%s) - 5))

newest_checkpoint() { find "$run_dir/checkpoints" -maxdepth 1 -regex '.*/step_[0-9]+' 2>/dev/null | sort | tail -1; }

on_every_rank train "$@" ${last_moment:+"train.deadline=$last_moment"} &
step=$!
status=late
while [[ -z $last_moment ]] || ((EPOCHSECONDS < last_moment)); do
    if ! kill -0 "$step" 2>/dev/null; then
        wait "$step"
        status=$?
        break
    fi
    sleep 0.5
done

# A cancelled job stays cancelled. One that SLURM has pre-empted or requeued is SLURM's to restart.
state=$(job_field JobState)
[[ ${state:-RUNNING} == RUNNING ]] || exit "${status/late/1}"

if [[ $status == 0 ]]; then
    [[ $(<"$run_dir/outcome") == interrupted ]] || exit 0
    say "saved, and requeueing."
    scontrol requeue "$this_job"
    exit
fi

read -r code suspects <"$K3_ATTEMPT/first-failure/task" 2>/dev/null || code=$status suspects=
case $code in
2 | 3)
    say "not retrying: the run would fail in the same way."
    exit "$code"
    ;;
late) say "the tasks did not stop before the time limit." ;;
4)
    cp -r "$run_dir/stacks" "$K3_ATTEMPT"  # the next start clears them
    suspects=$(cut -d' ' -f2 "$K3_ATTEMPT/stacks/silent.txt" 2>/dev/null | sort -u | paste -sd,)
    say "the run hung. Stack traces are in $K3_ATTEMPT/stacks. Silent hosts: ${suspects:-none}."
    ;;
5)
    say "a task on ${suspects:-an unknown host} lost touch with another, which left no trace. No host is blamed."
    suspects=
    ;;
134)
    # NCCL aborts a rank whose own GPU has failed, and just so one whose peer has gone.
    say "a task aborted, first on ${suspects:-an unknown host}."
    (($(cat "$run_dir/slurm/$this_job".*/first-failure/task | grep -cxF "134 $suspects") > 1)) || suspects=
    ;;
*) say "a task failed with status $code, first on ${suspects:-an unknown host}." ;;
esac

newest_checkpoint >"$K3_ATTEMPT/failed-at"
failures=$(for earlier in "$run_dir/slurm/$this_job".*/failed-at; do
    cmp -s "$earlier" "$K3_ATTEMPT/failed-at" && echo
done | wc -l)
if ((failures > ${K3_RETRIES:-3})); then
    say "giving up after $failures failures with no new checkpoint."
    exit "${code/late/1}"
fi

excluded=$(job_field ExcNodeList)
excluded=$(scontrol show hostnames "${excluded/(null)/},$suspects" | sort -u | paste -sd,)
working=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format='%N %T' | grep -E ' (idle|mixed|allocated|completing)$')
spare=$(cut -d' ' -f1 <<<"$working" | grep -cvxFf <(tr , '\n' <<<"$excluded"))
if [[ $suspects == *,*,* ]]; then
    say "so many silent hosts point to the file system or the network, not to them."
    suspects=
elif [[ -n $suspects ]] && ((spare < SLURM_JOB_NUM_NODES)); then
    say "the partition is too small to do without $suspects."
    suspects=
fi
say "requeueing${suspects:+, without $excluded}."
# Only a pending job can change its exclusions, so this script must outlive the requeue's SIGTERM for a moment.
trap '' TERM
scontrol requeue "$this_job"
[[ -z $suspects ]] || scontrol update JobId="$this_job" ExcNodeList="$excluded"
