# MoCo v3 on the built-in demo set. mocov3-imagenet.yaml has the published settings.

extends: simclr.yaml

model:
  head_width: 512
  head_out: 128

train:
  objective: mocov3
  epochs: 10

method:
  momentum: 0.95                 # a short run needs a quick teacher
