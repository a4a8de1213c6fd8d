# Barlow Twins on ImageNet, with the published settings for 1000 epochs of ResNet-50.
#
#   python -m hpc.submit barlow-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.08, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  blur_probability: [1.0, 0.1]
  solarize_probability: [0.0, 0.2]

model:
  head_width: 8192
  head_out: 8192

train:
  objective: barlow
  batch_size: 2048
  epochs: 1000

optim:
  lr: 0.2
  lr_scaling: linear
  lr_in_momentum: false
  final_lr_scale: 0.001
  # The authors' gradients were 16 times too small, so their 0.0048 and 1e-6 come to these.
  bias_lr_scale: 0.0015
  weight_decay: 1.6e-5
