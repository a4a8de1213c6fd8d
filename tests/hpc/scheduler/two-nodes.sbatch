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
#SBATCH --signal=URG@120
#SBATCH --time=12:00:00

# setup
export SIMCLR_HPC_RUN_DIR='/my run'
trap '[[ $BASH_SOURCE != "$0" ]] || { echo "error: cluster.setup failed at ${BASH_COMMAND%%[ =]*}, in line $LINENO of the batch script."; exit 2; }' ERR
module load ${X}
trap - ERR

# command
export SUBMITIT_EXECUTOR=slurm
run=$SIMCLR_HPC_RUN_DIR status=0
export PYTHONPATH="$run/code${PYTHONPATH:+:$PYTHONPATH}" SLURM_EXPORT_ENV=ALL
trap : TERM  # Outlive a preemption or a cancel, to record it.
python3 -P -m hpc guard "$run" &
srun --kill-on-bad-exit --wait=0 --unbuffered --ntasks-per-node=4 --cpus-per-task=4 \
    python3 -P -m hpc run "$run" || status=$?


# teardown
python3 -P -m hpc finish "$run" --exit-status "$status"
