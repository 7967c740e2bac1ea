# shellcheck shell=bash
# Your cluster's settings. Source this file before sbatch, for the account and partition; jobs read it again.
# To keep it outside the checkout, export K3_SITE=/path/to/your/copy.

# export SBATCH_ACCOUNT=my-account SBATCH_PARTITION=h100 SBATCH_TIMELIMIT=4:00:00

# With an image, tasks run in it through pyxis, and it must hold k3mega. Otherwise they use K3_VENV.
: "${K3_IMAGE:=}"
: "${K3_MOUNTS:=}"        # such as /lustre:/lustre. The run and the data must keep their paths.
: "${K3_VENV:=}"          # empty is the checkout's .venv
: "${K3_SCRATCH:=/tmp}"   # on each node's own disk, for Triton's cache and the live MLflow database
: "${K3_RETRIES:=3}"      # after failures with no new checkpoint between them

# export NCCL_IB_HCA=mlx5 NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0
# export CUDA_VISIBLE_DEVICES=    # to run on the CPUs of nodes that have GPUs
