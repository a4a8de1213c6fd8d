# SimCLR on all of Fashion-MNIST, sized for two CPU cores.

data:
  path: fashion-mnist

views:
  size: 28
  crop_area: [0.4, 1.0]
  color_strength: 0.5
  blur_probability: 0.0
  eval_crop: 1.0

model:
  backbone: convnet
  widths: [24, 48, 64, 128]
  strides: [2, 2, 1, 2]
  pool: false
  head_layers: 2
  head_width: 256
  head_out: 128

train:
  batch_size: 256
  epochs: 6
  temperature: 0.2

optim:
  name: adamw
  lr: 0.005
  lr_scaling: none
  warmup_epochs: 0.5

eval:
  bank_size: 60000
