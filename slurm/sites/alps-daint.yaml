# Daint on CSCS Alps, with GH200. Written from the site's guide (docs.cscs.ch), and not run.
# Add your cluster.account. Build the image there, as simclr.sqsh: the nodes have ARM CPUs.
# Between nodes, NCCL needs the site's aws-ofi-nccl plug-in. Without it the run warns that it uses TCP.
cluster:
  partition: normal
  gpus_per_node: 4
  cpus_per_task: 72
  time: 24:00:00
container:
  runtime: enroot
nccl:
  profile: slingshot
