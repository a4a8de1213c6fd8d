# SimCLR on ImageNet, with the reference settings: 100 epochs of ResNet-50 at batch 4096.
#
#   python -m hpc.submit simclr-imagenet.yaml data.path=TRAIN data.val_path=VAL \
#       cluster.nodes=8 cluster.gpus_per_node=4
#
# On fewer GPUs, add train.chunk_size=1024. For the published kind of score, see linear-imagenet.yaml.

data:
  path: ???                      # class folders, or the shards of `hpc pack`

views:
  size: 224
  crop_area: [0.1, 1.0]
  color_strength: 1.0
  blur_probability: 0.5

model:
  backbone: resnet50
  head_layers: 3
  head_width: 2048
  head_out: 128

train:
  batch_size: 4096
  epochs: 100
  temperature: 0.1

optim:
  name: lars
  lr: 0.075                      # 4.8 at this batch, as is 0.3 with linear scaling
  lr_scaling: sqrt
  warmup_epochs: 10
  weight_decay: 1e-4

eval:
  every_epochs: 10
