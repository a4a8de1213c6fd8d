# MAE on the built-in demo set. mae-imagenet.yaml has the published settings.

extends: simclr.yaml

views:
  kind: supervised               # one crop, only mirrored
  crop_area: [0.8, 1.0]

model:
  backbone: vit
  patch_size: 7
  vit_width: 64
  vit_depth: 3
  vit_heads: 4
  vit_positions: sine

train:
  objective: mae
  epochs: 60

method:
  decoder_depth: 1
  decoder_width: 64
  decoder_heads: 4
  normalize_patches: false       # many patches of these images are plain black

optim:
  lr: 0.003
  beta2: 0.95
  warmup_epochs: 2
  weight_decay: 0.05
