# LeJEPA on ImageNet, with the settings of its authors' scripts for 100 epochs of ViT-L/14.
#
#   python -m hpc.submit lejepa-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  size: 238
  crop_area: [0.3, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  solarize_probability: 0.2
  groups:
    local: {count: 6, size: 98, crop_area: [0.05, 0.3]}

model:
  backbone: vit
  patch_size: 14
  vit_width: 1024
  vit_depth: 24
  vit_heads: 16
  drop_path: 0.1
  head_out: 512

train:
  objective: lejepa
  batch_size: 512

optim:
  name: adamw
  lr: 5e-4
  lr_scaling: none
  final_lr_scale: 0.001
  weight_decay: 0.05
