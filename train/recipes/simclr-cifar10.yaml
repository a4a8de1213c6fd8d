# SimCLR on CIFAR-10, with the reference settings: ResNet-18 with a small stem, and no blur.

data:
  path: cifar10

views:
  size: 32
  crop_area: [0.08, 1.0]
  color_strength: 0.5
  blur_probability: 0.0
  eval_crop: 1.0

model:
  backbone: resnet18
  small_stem: true
  head_layers: 3
  head_width: 512
  head_out: 128

train:
  batch_size: 512
  epochs: 1000
  temperature: 0.5

optim:
  name: lars
  lr: 1.0
  lr_scaling: linear
  warmup_epochs: 10
  weight_decay: 1e-4

eval:
  every_epochs: 50
