# SwAV on the built-in demo set. swav-imagenet.yaml has the published settings.

extends: simclr.yaml

views:
  groups:
    local: {count: 2, size: 16, crop_area: [0.15, 0.4]}

model:
  head_width: 256

train:
  objective: swav
  epochs: 10
  temperature: 0.1

method:
  prototypes: 100
  frozen_steps: 39
