# Fine-tune a pretrained ResNet-50 on CIFAR-10. model.weights also takes a run folder.
#
#   python -m hpc.submit finetune-cifar10.yaml cluster.nodes=4 cluster.gpus_per_node=4

data:
  path: cifar10

views:
  kind: supervised
  size: 224
  crop_area: [0.5, 1.0]
  eval_crop: 1.0

model:
  backbone: resnet50
  weights: pretrained

train:
  objective: supervised
  batch_size: 512
  epochs: 20

optim:
  name: sgd
  nesterov: true
  lr: 0.01
  lr_scaling: linear
  warmup_epochs: 1
  weight_decay: 1e-4

eval:
  every_epochs: 1
