# AWS nodes with EFA. NCCL reaches EFA through libfabric and the aws-ofi-nccl plug-in, which
# the image lacks, so the host's are bound in. Check these paths on your nodes.
# The image needs a glibc as new as the host's: on Ubuntu 24.04, build it with --base docker://ubuntu:24.04.
cluster:
  gpus_per_node: 8
  cpus_per_task: 12
  sbatch:
    exclusive: true
container:
  binds: [/opt/amazon]
  env:
    LD_LIBRARY_PATH: /opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/.singularity.d/libs
nccl:
  profile: efa
