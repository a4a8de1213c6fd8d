# SimSiam on ImageNet, with the published settings for 100 epochs of ResNet-50.
#
#   python -m hpc.submit simsiam-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.2, 1.0]
  color_jitter: [0.4, 0.4, 0.4, 0.1]

model:
  head_out: 2048

train:
  objective: simsiam
  batch_size: 512

optim:
  name: sgd
  lr: 0.05
  lr_scaling: linear
  warmup_epochs: 0
  weight_decay: 1e-4
  decay_biases: true
