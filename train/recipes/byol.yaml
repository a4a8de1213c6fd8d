# BYOL on the built-in demo set. byol-imagenet.yaml has the published settings.

extends: simclr.yaml

model:
  head_width: 512
  head_out: 128

train:
  objective: byol
  epochs: 15

method:
  momentum: 0.95                 # a short run needs a quick teacher
