#!/usr/bin/env bash
# One rank of slurm/pretrain.sh. It records where it runs, and whether it was the first to fail.
scratch=${K3_SCRATCH:-/tmp}/k3mega-$(id -u)
mkdir -p "$scratch"
export TMPDIR=$scratch TRITON_CACHE_DIR=$scratch/triton TORCHINDUCTOR_CACHE_DIR=$scratch/inductor
export TRITON_CACHE_AUTOTUNING=1
ulimit -n "$(ulimit -Hn)"  # checkpoints need a socket for every other rank
# A node's cores are shared out, or every rank would start a thread on each.
neighbours=$((SLURM_STEP_NUM_TASKS / SLURM_STEP_NUM_NODES))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((($(nproc) + neighbours - 1) / neighbours))}
echo "$SLURMD_NODENAME" >"$K3_ATTEMPT/rank_$SLURM_PROCID"

trap 'kill -USR1 "$rank" 2>/dev/null' USR1 TERM
"$@" &
rank=$!
while kill -0 "$rank" 2>/dev/null; do wait "$rank"; done
wait "$rank"
code=$?
if ((code != 0)) && mkdir "$K3_ATTEMPT/first-failure" 2>/dev/null; then
    echo "$code $SLURMD_NODENAME" >"$K3_ATTEMPT/first-failure/task"
fi
exit "$code"
