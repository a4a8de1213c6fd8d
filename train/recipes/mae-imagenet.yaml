# MAE on ImageNet, with the published settings for 1600 epochs of ViT-B/16.
#
#   python -m hpc.submit mae-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  kind: supervised               # one crop, only mirrored
  crop_area: [0.2, 1.0]

model:
  backbone: vit
  vit_width: 768
  vit_heads: 12
  vit_positions: sine

train:
  objective: mae
  epochs: 1600

optim:
  name: adamw
  lr: 1.5e-4
  lr_scaling: linear
  beta2: 0.95
  warmup_epochs: 40
  weight_decay: 0.05
