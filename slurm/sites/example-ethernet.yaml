# A lab's few machines, with a slow management network and a fast one for data.
cluster:
  gpus_per_node: 2
  cpus_per_task: 8
nccl:
  profile: ethernet
  # `python -m hpc doctor --tune` times each interface, and prints these lines for the best.
  env:
    NCCL_SOCKET_IFNAME: "=ens1f0"
    GLOO_SOCKET_IFNAME: ens1f0
