# LeJEPA on ImageNet, with the published views, head and optimiser.
# The model, ViT-S/14, the batch and the length are our choices.
#
#   python -m hpc.submit lejepa-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4

extends: simclr-imagenet.yaml

views:
  crop_area: [0.3, 1.0]
  color_jitter: [0.4, 0.4, 0.2, 0.1]
  solarize_probability: 0.2
  groups:
    local: {count: 6, size: 98, crop_area: [0.05, 0.3]}

model:
  backbone: vit
  patch_size: 14
  head_out: 16

train:
  objective: lejepa
  batch_size: 512

optim:
  name: adamw
  lr: 5e-4
  lr_scaling: none
  final_lr_scale: 0.001
  weight_decay: 0.05
