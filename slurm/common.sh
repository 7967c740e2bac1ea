# shellcheck shell=bash
# What the batch scripts share. They set `scripts` to this folder first.

# shellcheck source=slurm/site.sh
source "${K3_SITE:-$scripts/site.sh}"
export MLFLOW_DISABLE_TELEMETRY=true
unset K3_ATTEMPT SLURM_TIME_FORMAT
scratch=${K3_SCRATCH:-/tmp}/k3mega-$UID

# --exclusive gives the job all its nodes' GPUs, but a step only those that it asks for.
gpus=${SLURM_GPUS_ON_NODE:-0}
# srun would take sbatch's options for its own. They would clash with ours, or hide a rank's neighbours from NCCL.
unset SLURM_GPUS SLURM_GPUS_PER_{NODE,SOCKET,TASK} SLURM_{CPUS,MEM,NTASKS}_PER_GPU SLURM_{GPU,TRES}_BIND SLURM_TRES_PER_TASK
# A site's WaitTime would kill the first rank while it finishes its reports.
step_options=(--export=ALL --cpu-bind=none --wait=0)
((gpus == 0)) || step_options+=(--gres="gpu:$gpus")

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

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
tasks_per_node=${SLURM_NTASKS_PER_NODE:-$((gpus ? gpus : 1))}
ranks=$((SLURM_JOB_NUM_NODES * tasks_per_node))

export_rendezvous() {
    MASTER_ADDR=$(node_field "$(head -1 <<<"$nodes")" NodeAddr)
    export MASTER_ADDR MASTER_PORT=$((20000 + (SLURM_JOB_ID * 16 + ${SLURM_RESTART_COUNT:-0}) % 10000))
}

if [[ -n ${K3_IMAGE:-} ]]; then
    k3mega=k3mega
    # shellcheck source=slurm/pyxis.sh
    source "$scripts/pyxis.sh"
else
    k3mega=${K3_VENV:-$scripts/../.venv}/bin/k3mega
    [[ -x $k3mega ]] || { echo "k3mega: error: there is no $k3mega. Run make setup, or set K3_VENV." >&2; exit 2; }
fi

# Sets `task` to what follows a step's own options in srun, up to k3mega's arguments.
describe_task() {
    local name
    # On the command line, since an image's values win over the job's, and SLURM rewrites CUDA_VISIBLE_DEVICES.
    task=("${step_options[@]}" env)
    for name in $(compgen -e | grep -E '^(NCCL|TORCH_NCCL|GLOO|MASTER)_'); do task+=("$name=${!name}"); done
    [[ ${CUDA_VISIBLE_DEVICES-unset} =~ ^(-1)?$ ]] && task+=(CUDA_VISIBLE_DEVICES=)
    task+=(bash "$scripts/task.sh" "$scratch" "$k3mega")
}

# on_node NODE ARGUMENT... runs one k3mega there.
on_node() {
    describe_task
    srun --nodelist="$1" --nodes=1 --ntasks=1 --ntasks-per-node=1 "${task[@]}" "${@:2}"
}

# on_every_rank ARGUMENT... becomes the srun of one k3mega for each rank.
on_every_rank() {
    export_rendezvous
    describe_task
    exec srun --ntasks="$ranks" --ntasks-per-node="$tasks_per_node" --kill-on-bad-exit=1 "${task[@]}" "$@"
}
