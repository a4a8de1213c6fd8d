# Go on training a released DINOv2 on your own images, which need no labels.
#
#   python -m hpc.submit adapt.yaml data.path=FOLDER
#
# With labelled images in eval.sets or data.val_path, the run compares itself with the released
# model as it goes, and keeps its best checkpoint.

data:
  path: ???

views:
  size: 224                      # a multiple of the model's patch, 14
  crop_area: [0.32, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: 0.1

model:
  backbone: hf/facebook/dinov2-small
  head_layers: 0                 # a new head is random, and its gradients undo the released features

train:
  objective: simclr
  batch_size: 32                 # over all GPUs together; with many images, raise it
  epochs: 2
  temperature: 0.1
  last_blocks: 4
  anchor: 10                     # lower it for many images that are very unlike photos

optim:
  name: adamw
  lr: 3e-4
  lr_scaling: none
  warmup_epochs: 0.3
  layer_decay: 0.75
  weight_decay: 0.04

eval:
  every_epochs: 1
  best: auto
