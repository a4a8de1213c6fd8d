# Roihu at CSC, with GH200. Written from the site's guide (docs.csc.fi), and not run.
# Add your cluster.account. For more than one node, use the partition gpularge.
# Build the image on the GPU login node: the nodes have ARM CPUs.
cluster:
  partition: gpumedium
  gpus_per_node: 4
  cpus_per_task: 72
  time: 36:00:00
  sbatch:
    gres: gpu:gh200:4
