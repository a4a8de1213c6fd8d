# Lonestar6 at TACC, with A100. Written from the site's guide (docs.tacc.utexas.edu), and not run.
# Jobs get whole nodes, and must not ask for GPUs or memory. Build the image on a compute node.
cluster:
  partition: gpu-a100
  gpus_per_node: 3
  cpus_per_task: 42
  time: 48:00:00
  omit: [gpus-per-node, mem]
  setup:
    - module load tacc-apptainer
