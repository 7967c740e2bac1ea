# shellcheck shell=bash disable=SC2154
# The part of common.sh that puts the tasks in K3_IMAGE.

# pyxis takes a name for a registry's, unless it starts with a dot or a slash.
[[ ! -f $K3_IMAGE ]] || K3_IMAGE=$(realpath "$K3_IMAGE")
# NVIDIA's images ask for every GPU, and enroot does not start them on a node with no driver.
((gpus)) || [[ -e /proc/driver/nvidia/version ]] || export NVIDIA_VISIBLE_DEVICES=void
# A mounted home folder's packages would win over the image's.
export PYTHONNOUSERSITE=1

# An image is read-only, and its /tmp is in memory and ends with the step. What is mounted must exist.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 mkdir -p "$scratch"
IFS=, read -ra mounts <<<"${K3_MOUNTS:-}"
for needed in "$PWD" "$scripts" "$scratch"; do
    for mount in "${mounts[@]}"; do
        IFS=: read -r outside inside _ <<<"$mount"
        inside=${inside:-$outside}
        [[ $needed/ == "${inside%/}"/* ]] && continue 2
    done
    mounts+=("$needed:$needed")
done
step_options+=(--container-image="$K3_IMAGE" --container-workdir="$PWD" --container-mounts="$(IFS=, && echo "${mounts[*]}")")
