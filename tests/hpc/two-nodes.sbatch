#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=4
#SBATCH --job-name=simclr
#SBATCH --mem=1536M
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --open-mode=append
#SBATCH --output='/my run/logs/job.log'
#SBATCH --partition=gpu
#SBATCH --requeue
#SBATCH --signal=USR2@120
#SBATCH --time=12:00:00

# setup
module load ${X}

# command
export SUBMITIT_EXECUTOR=slurm
run='/my run'
export PYTHONPATH="$run/code${PYTHONPATH:+:$PYTHONPATH}" SLURM_EXPORT_ENV=ALL
trap : TERM  # Outlive a preemption or a cancel, to record it.
status=0
srun --kill-on-bad-exit --unbuffered --cpus-per-task=4 \
    python3 -P -m hpc run "$run" || status=$?


# teardown
python3 -P -m hpc finish "$run" --exit-status "$status"
