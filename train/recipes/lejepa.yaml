# LeJEPA on the built-in demo set. lejepa-imagenet.yaml has the published settings.

extends: simclr.yaml

views:
  groups:
    local: {count: 2, size: 16, crop_area: [0.15, 0.4]}

model:
  head_width: 256
  head_out: 32

train:
  objective: lejepa
  epochs: 10

method:
  directions: 64
