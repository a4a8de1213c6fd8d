# VICReg on the built-in demo set. vicreg-imagenet.yaml has the published settings.

extends: simclr.yaml

model:
  head_width: 256
  head_out: 256

train:
  objective: vicreg
  epochs: 10
