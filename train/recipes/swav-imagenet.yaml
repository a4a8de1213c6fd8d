# SwAV on ImageNet, with the published settings for 100 epochs of ResNet-50.
#
#   python -m hpc.submit swav-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.14, 1.0]
  groups:
    local: {count: 6, size: 96, crop_area: [0.05, 0.14]}

model:
  head_layers: 2

train:
  objective: swav

optim:
  lr: 4.8
  lr_scaling: none
  lr_in_momentum: false
  first_lr_scale: 0.0625         # 0.3
  final_lr_scale: 0.001
  decay_biases: true
  weight_decay: 1e-6
