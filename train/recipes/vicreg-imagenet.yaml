# VICReg on ImageNet, with the published settings for 1000 epochs of ResNet-50.
#
#   python -m hpc.submit vicreg-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.08, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]

model:
  head_width: 8192
  head_out: 8192

train:
  objective: vicreg
  batch_size: 2048
  epochs: 1000

optim:
  lr: 0.2
  lr_scaling: linear
  lr_in_momentum: false
  final_lr_scale: 0.001
  weight_decay: 1e-6
