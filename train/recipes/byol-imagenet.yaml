# BYOL on ImageNet, with the published settings for 100 epochs of ResNet-50.
#
#   python -m hpc.submit byol-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.08, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]

model:
  head_layers: 2
  head_width: 4096
  head_out: 256

train:
  objective: byol

method:
  momentum: 0.99                 # 1000 epochs: 0.996

optim:
  lr: 0.45                       # 300 epochs: 0.3; 1000 epochs: 0.2, with a decay of 1.5e-6
  lr_scaling: linear
  lr_in_momentum: false
  weight_decay: 1e-6
