# DINOv2 on the built-in demo set. dinov2-imagenet.yaml has the published settings.

extends: simclr.yaml

views:
  groups:
    local: {count: 2, size: 14, crop_area: [0.15, 0.4]}

model:
  backbone: vit
  patch_size: 7
  vit_width: 64
  vit_depth: 3
  vit_heads: 4
  head_norm: false
  head_width: 256

train:
  objective: dinov2
  epochs: 20
  temperature: 0.1
  clip_norm: 3

method:
  prototypes: 256
  momentum: 0.95                 # a short run needs a quick teacher
  teacher_temperature: 0.04

optim:
  lr: 0.002
  warmup_epochs: 2
