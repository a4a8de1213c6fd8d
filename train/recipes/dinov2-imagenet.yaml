# DINOv2 on ImageNet, with the settings of its authors' short run of ViT-L/16.
#
#   python -m hpc.submit dinov2-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [0.0, 0.9]   # what their code does, though it says 1.0 and 0.1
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
  backbone: dinov2-large         # or -small, -base, -giant
  patch_size: 16
  drop_path: 0.3
  drop_path_rises: false
  head_norm: false
  head_out: 256

train:
  objective: dinov2
  batch_size: 2048
  epochs: 200                    # 125,000 steps, which they count as 100 epochs
  clip_norm: 3
  clip_each: part

method:
  frozen_epochs: 2
  temperature_epochs: 60

optim:
  name: adamw
  lr: 1.25e-4                    # 0.004 at a batch of 1024
  warmup_epochs: 20
  final_lr_scale: 0.000177       # 1e-6
  layer_decay: 0.9
  patch_lr_scale: 0.2
  weight_decay: 0.04
  final_weight_decay: 0.4
