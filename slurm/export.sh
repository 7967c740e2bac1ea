#!/usr/bin/env bash
# sbatch -N NODES slurm/export.sh SOURCE OUT [FLAG...]
#
# `k3mega export`, spread over the job's tasks. It uses no GPU. If it is cut short it leaves no OUT, and carries on later.
#SBATCH --job-name=k3mega-export --output=k3mega-%j.out --open-mode=append --nodes=1 --exclusive --mem=0 --requeue
set -uo pipefail
# A job runs a copy of this file, so ask SLURM where the original is.
scripts=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/export\.sh.*|\1|p' | head -1)
# shellcheck source=slurm/common.sh
source "$scripts/common.sh"

on_every_rank export --spread "$@"
