# LUMI-G, with AMD MI250X. Written from the site's guide (docs.lumi-supercomputer.eu), and not run.
# Add your cluster.account. The image needs a ROCm build of torch: see docs/guides/containers.md.
cluster:
  partition: standard-g
  gpus_per_node: 8 # Each of the four MI250X counts as two.
  cpus_per_task: 7 # Jobs get 56 of a node's 64 cores.
  time: 2-00:00:00
container:
  runtime: singularity
nccl:
  profile: slingshot
  env:
    NCCL_SOCKET_IFNAME: hsn
