# Distil a large model into a small one, on your own images, which need no labels.
#
#   python -m hpc.submit distill.yaml data.path=FOLDER method.teacher=RUN model.backbone=resnet18

data:
  path: ???

views:
  size: 224
  count: 1                       # the teacher and the student see the same view
  crop_area: [0.2, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  gray_probability: 0.0
  blur_probability: 0.1

model:
  backbone: resnet18

train:
  objective: distill
  batch_size: 256
  epochs: 100
  clip_norm: 1

method:
  teacher: hf/facebook/dinov2-small

optim:
  name: adamw
  lr: 0.003                      # for a ViT, or to start from published weights: 0.0005
  lr_scaling: none
  warmup_epochs: 1
  weight_decay: 0.05
