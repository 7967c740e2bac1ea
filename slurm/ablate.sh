#!/usr/bin/env bash
# sbatch --array=1-N -N NODES slurm/ablate.sh FILE DIR [OVERRIDE...]
#
# Task i trains into DIR/i, with the shared overrides and then those on line i of FILE. Each task is a pretrain.sh.
#SBATCH --job-name=k3mega-ablate --output=k3mega-%A_%a.out --open-mode=append --exclusive --mem=0 --requeue
set -uo pipefail
# A job runs a copy of this file, so ask SLURM where the original is.
scripts=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/ablate\.sh.*|\1|p' | head -1)

line=$(sed -n "${SLURM_ARRAY_TASK_ID:?submit this script with --array}{s/^\xEF\xBB\xBF//;s/\r$//;p}" "${1:?give a file of overrides}")
[[ -n ${line// /} ]] || { echo "k3mega: error: $1 has no overrides on line $SLURM_ARRAY_TASK_ID." >&2; exit 2; }
# xargs splits as a shell does, quotes included, and runs nothing.
words=$(xargs printf '%s\n' <<<"$line") || exit 2
mapfile -t own <<<"$words"
exec bash "$scripts/pretrain.sh" "${@:3}" "${own[@]}" "run.dir=${2:?give a folder for the runs}/$SLURM_ARRAY_TASK_ID"
