# DINOv2 on ImageNet, with the settings of its authors' short run of ViT-L/16.
# Theirs has the same drop-path in every block, and a fifth of the rate for the patch embedding.
#
#   python -m hpc.submit dinov2-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]
  crop_area: [0.32, 1.0]
  groups:
    local:
      count: 8
      size: 96
      crop_area: [0.05, 0.32]
      blur_probability: 0.5
      solarize_probability: 0.0

model:
  backbone: vit
  vit_width: 1024
  vit_depth: 24
  vit_heads: 16
  vit_layer_scale: 1e-5
  drop_path: 0.3
  head_norm: false
  head_out: 256

train:
  objective: dinov2
  batch_size: 2048
  epochs: 200                    # 125,000 steps, which they count as 100 epochs
  clip_norm: 3

method:
  frozen_epochs: 2
  temperature_epochs: 60

optim:
  name: adamw
  lr: 1.25e-4                    # 0.004 at a batch of 1024
  warmup_epochs: 20
  final_lr_scale: 0.0002
  layer_decay: 0.9
  weight_decay: 0.04
  final_weight_decay: 0.4
