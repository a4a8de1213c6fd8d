# DINO on the built-in demo set. dino-imagenet.yaml has the published settings.

extends: simclr.yaml

views:
  groups:
    local: {count: 2, size: 16, crop_area: [0.15, 0.4]}

model:
  head_width: 256

train:
  objective: dino
  epochs: 15
  temperature: 0.1
  clip_norm: 3
  clip_each: true

method:
  prototypes: 512
  momentum: 0.95                 # a short run needs a quick teacher
