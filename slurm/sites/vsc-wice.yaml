# wICE at KU Leuven, with A100. Written from the site's guide (docs.vscentrum.be), and not run.
# Add your cluster.account. Memory comes with the cores.
cluster:
  partition: gpu_a100
  gpus_per_node: 4
  cpus_per_task: 18
  time: 72:00:00
  omit: [mem]
  sbatch:
    clusters: wice
