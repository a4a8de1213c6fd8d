#!/bin/bash
# Score a run's newest checkpoint, in the run's image:  sbatch evaluate.sbatch RUN [key=value ...]
#SBATCH --job-name=simclr-evaluate
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=1:00:00

# Load modules and activate your environment here.

srun --kill-on-bad-exit --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m hpc run --evaluate "$@"
