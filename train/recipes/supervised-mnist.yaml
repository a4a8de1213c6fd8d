# A small classifier on MNIST, from scratch. It needs no GPU.

data:
  path: mnist

views:
  kind: supervised
  size: 28
  crop_area: [0.8, 1.0]
  flip_probability: 0.0
  eval_crop: 1.0

model:
  backbone: convnet

train:
  objective: supervised
  batch_size: 128
  epochs: 3

optim:
  name: adamw
  lr: 0.005
  lr_scaling: none
  warmup_epochs: 0.1

eval:
  every_epochs: 1
