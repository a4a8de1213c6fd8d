# MoCo v3 on ImageNet, with the published settings for 100 epochs of ResNet-50.
#
#   python -m hpc.submit mocov3-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]
  crop_area: [0.2, 1.0]

model:
  head_layers: 2
  head_width: 4096
  head_out: 256

train:
  objective: mocov3
  temperature: 1.0

optim:
  lr: 0.6                        # longer runs: 0.3
  lr_scaling: linear
  lr_in_momentum: false
  weight_decay: 1e-6
