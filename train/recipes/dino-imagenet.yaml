# DINO on ImageNet, with the published settings for 100 epochs of ViT-S/16.
#
#   python -m hpc.submit dino-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]
  crop_area: [0.4, 1.0]
  groups:
    local:
      count: 8
      size: 96
      crop_area: [0.05, 0.4]
      blur_probability: 0.5
      solarize_probability: 0.0

model:
  backbone: vit
  drop_path: 0.1
  head_norm: false
  head_out: 256

train:
  objective: dino
  batch_size: 512
  clip_norm: 3
  clip_each: true

optim:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  final_lr_scale: 0.001
  weight_decay: 0.04
  final_weight_decay: 0.4
