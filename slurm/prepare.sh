#!/usr/bin/env bash
# sbatch slurm/prepare.sh INPUT... --out DIR [FLAG...]
#
# `k3mega prepare` on all of one node's cores. If it is cut short, submit it again and it carries on.
#SBATCH --job-name=k3mega-prepare --output=k3mega-%j.out --open-mode=append --nodes=1 --exclusive --mem=0 --requeue
set -uo pipefail
# A job runs a copy of this file, so ask SLURM where the original is.
scripts=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/prepare\.sh.*|\1|p' | head -1)
# shellcheck source=slurm/common.sh
source "$scripts/common.sh"

on_node "$SLURMD_NODENAME" prepare "$@"
