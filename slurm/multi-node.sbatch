#!/bin/bash
# Train on several nodes:  sbatch multi-node.sbatch simclr.yaml [key=value ...]
# The lines below choose the resources, and the recipe's cluster section does not.
#SBATCH --job-name=simclr
#SBATCH --nodes=2
# One task for each GPU. Ask for GPUs by the node: --gpus-per-task can hide them from NCCL.
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
# Save two minutes before the time limit, and come back.
#SBATCH --signal=URG@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate your environment here.
# MASTER_ADDR, MASTER_PORT and NCCL_ variables need no setting: `hpc run` works them out.

trap : TERM # Outlive a preemption or a cancel, to record it.
python -m hpc guard "$@" & # It ends an srun that has lost touch with its tasks.
srun --kill-on-bad-exit --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m hpc run "$@"
python -m hpc finish --exit-status $? "$@"
