# A university cluster with InfiniBand and environment modules. Copy this file to
# ~/.config/simclr-hpc/sites/NAME.yaml, edit it, and set cluster.site or SIMCLR_HPC_SITE to NAME.
cluster:
  partition: gpu
  account: my-project
  gpus_per_node: 4
  cpus_per_task: 12            # a node's cores, divided by its GPUs
  mem_gb: 0                    # all of a node's memory
  time: 24:00:00               # the partition's limit: a longer run requeues itself
  setup:
    - module load apptainer
  # sbatch:
  #   gres: gpu:a100:4         # where GPUs must be asked for by type
container:
  binds: [/scratch]
# NCCL needs nothing here: InfiniBand is found, and so is the interface that reaches rank 0.
