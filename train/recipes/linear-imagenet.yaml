# The reference linear protocol on ImageNet: only the last layer learns, on crops and flips.
#
#   python -m hpc.submit linear-imagenet.yaml model.weights=RUN data.path=TRAIN data.val_path=VAL

data:
  path: ???
  val_path: ???

views:
  kind: supervised
  size: 224
  crop_area: [0.08, 1.0]
  eval_crop: 0.875

model:
  backbone: resnet50
  weights: ???                   # a run folder, or an exported file

train:
  objective: supervised
  freeze_encoder: true
  batch_size: 4096
  epochs: 90

optim:
  name: sgd
  nesterov: true
  lr: 0.1
  lr_scaling: linear
  warmup_epochs: 0
  weight_decay: 0

eval:
  every_epochs: 10
