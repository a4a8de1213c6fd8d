# Go on training a released DINOv2 on your own images, which need no labels.
#
#   python -m hpc.submit adapt.yaml data.path=FOLDER
#
# With class folders and data.val_path, the run scores the model before and after.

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
  batch_size: 64
  epochs: 2
  temperature: 0.1

optim:
  name: adamw
  lr: 8e-5
  lr_scaling: none
  warmup_epochs: 0.3
  layer_decay: 0.75              # the first blocks hardly move
  weight_decay: 0.04
