# Foveated SimCLR on COCO: the views are fixations, each a stack of five concentric windows.
#
#   python -m hpc.submit foveated-coco.yaml data.path=coco/train2017 data.val_path=coco/val2017

data:
  path: ???                      # the images' folder, or its annotations file

views:
  kind: foveated
  size: 30
  windows: [640, 400, 240, 100, 30]
  fixations: 11
  max_angle: 30
  flip_probability: 0.5
  eval_fixations: 5

model:
  backbone: resnet18
  small_stem: true
  pool: false                    # 512 x 4 x 4 = 8192 features
  head_layers: 2
  head_width: 1024
  head_out: 128
  head_norm: false

train:
  batch_size: 256
  epochs: 100
  temperature: 0.05

optim:
  name: sgd
  lr: 0.03
  lr_scaling: linear
  warmup_epochs: 5
  weight_decay: 1e-4

eval:
  bank_size: 20000               # an image has 5 x 8192 features
