#!/usr/bin/env bash
# sbatch -N NODES slurm/doctor.sh OVERRIDE...
#
# `k3mega doctor` on every GPU of the allocation, in the environment that training will have.
#SBATCH --job-name=k3mega-doctor --output=k3mega-%j.out --exclusive --mem=0 --time=30
set -uo pipefail
# A job runs a copy of this file, so ask SLURM where the original is.
scripts=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/doctor\.sh.*|\1|p' | head -1)
# shellcheck source=slurm/common.sh
source "$scripts/common.sh"

on_every_rank doctor "$@"
