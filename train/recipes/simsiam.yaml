# SimSiam on the built-in demo set. simsiam-imagenet.yaml has the published settings.

extends: simclr.yaml

model:
  head_width: 512
  head_out: 512

train:
  objective: simsiam
  epochs: 15

method:
  predictor_width: 128
