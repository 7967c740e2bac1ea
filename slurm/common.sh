# shellcheck shell=bash
# What the batch scripts share. They set `scripts` to this folder first.

# shellcheck source=slurm/site.sh
source "${K3_SITE:-$scripts/site.sh}"
export K3_SCRATCH MLFLOW_DISABLE_TELEMETRY=true

if [[ -n ${K3_IMAGE:-} ]]; then
    k3mega=k3mega
    container=(--container-image="$K3_IMAGE" --container-workdir="$PWD" ${K3_MOUNTS:+--container-mounts="$K3_MOUNTS"})
else
    k3mega=${K3_VENV:-$scripts/../.venv}/bin/k3mega
    container=()
    [[ -x $k3mega ]] || { echo "k3mega: error: there is no $k3mega. Run make setup, or set K3_VENV." >&2; exit 2; }
fi

say() { echo "k3mega: $*"; }

# A busy controller times out now and then.
scontrol() {
    local try
    for try in 1 2 3 4 5; do
        command scontrol "$@" && return
        sleep $((try * 2))
    done
    return 1
}

# One field of this job, or of a node: job_field EndTime, node_field n1 NodeAddr.
job_field() { scontrol show job --oneliner "$this_job" | grep -oP "(?<= )$1=\K\S*" | head -1; }
node_field() { scontrol show node --oneliner "$1" | grep -oP "(?<= )$2=\K\S*"; }

# The last task of an array has the array's own id, which would name all of them.
this_job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
this_job=${this_job:-$SLURM_JOB_ID}

# on_node NODE ARGUMENT... runs one k3mega there.
on_node() { srun --nodelist="$1" --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpu-bind=none "${container[@]}" "$k3mega" "${@:2}"; }

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
tasks_per_node=${SLURM_NTASKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
ranks=$((SLURM_JOB_NUM_NODES * tasks_per_node))

export_rendezvous() {
    MASTER_ADDR=$(node_field "$(head -1 <<<"$nodes")" NodeAddr)
    export MASTER_ADDR MASTER_PORT=$((20000 + (SLURM_JOB_ID * 16 + ${SLURM_RESTART_COUNT:-0}) % 10000))
}
every_rank=(srun --ntasks="$ranks" --ntasks-per-node="$tasks_per_node" --cpu-bind=none --kill-on-bad-exit=1 "${container[@]}")
