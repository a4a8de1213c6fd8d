# Barlow Twins on the built-in demo set. barlow-imagenet.yaml has the published settings.

extends: simclr.yaml

model:
  head_width: 256
  head_out: 256

train:
  objective: barlow
  epochs: 10

method:
  redundancy_weight: 0.05        # a narrow head has fewer pairs of features
