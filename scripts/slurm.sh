#!/usr/bin/env bash
# One training or evaluation over several nodes, which survives its time limit and pre-emption:
#
#   sbatch --nodes=4 scripts/slurm.sh proteus train recipe=paper out=runs/paper
#
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# --mem=0 asks for all of a node's memory. Options on sbatch's command line override these.
set -uo pipefail

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # SLURM 22.05's srun does not inherit it
srun --wait=120 "$@" \
    "trainer.num_nodes=$SLURM_JOB_NUM_NODES" "trainer.devices=$SLURM_NTASKS_PER_NODE"
status=$?
# 143: a training has saved and stopped. 138: the warning ended a tokenizing or an evaluation.
# The same command resumes each.
if [[ ($status -eq 143 || $status -eq 138) && -z ${NO_REQUEUE:-} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
