format_version: 1
run:
  dir: /srv/run
  name: simclr
  seed: 0
  command: []
  managed: false
  code: []
cluster:
  launcher: auto
  site: null
  partition: null
  account: null
  qos: null
  constraint: null
  nodes: 1
  gpus_per_node: null
  tasks_per_node: null
  cpus_per_task: 4
  mem_gb: null
  time: null
  warn_s: null
  max_restarts: 3
  max_parallel: null
  setup: []
  python: null
  sbatch: {}
  srun: {}
  omit: []
container:
  image: null
  runtime: auto
  binds: []
  env: {}
nccl:
  profile: auto
  env: {}
watchdog:
  startup_s: 600.0
  stall_s: 600.0
  compile_s: 3600.0
  storage_s: 600.0
data:
  path: /srv/images
  val_path: null
  val_fraction: 0.25
  group_by: file
  split: null
  train_split: []
  val_split: null
  format: null
  root: null
  images:
  - B02.tif
  - B03.tif
  masks: []
  labels: []
  first_label: null
  axes: null
  channels: []
  channel_axis: auto
  range: null
  nodata: null
  backend: auto
  device: auto
  threads: null
  shuffle: auto
  stage_dir: null
  max_bad_fraction: 0.05
views:
  kind: simclr
  count: null
  size: 8
  crop_area:
  - 0.4
  - 1.0
  flip_probability: 0.5
  vertical_flip_probability: 0.0
  quarter_turns: false
  color_strength: 0.5
  color_jitter:
  - 0.8
  - 0.8
  - 0.8
  - 0.2
  color_probability: 0.8
  gray_probability: 0.2
  blur_probability: 0.0
  solarize_probability: 0.0
  groups: {}
  transform: null
  mean: []
  std: []
  eval_crop: 1.0
  windows:
  - 640
  - 400
  - 240
  - 100
  - 30
  fixations: 11
  max_angle: 30.0
  eval_fixations: 5
model:
  backbone: convnet
  weights: auto
  weights_part: null
  drop_path: 0.0
  small_stem: false
  pool: true
  widths:
  - 4
  - 4
  strides:
  - 2
  - 2
  patch_size: 16
  vit_width: 384
  vit_depth: 12
  vit_heads: 6
  vit_positions: learned
  vit_layer_scale: null
  vit_pool: token
  head_layers: 2
  head_norm: true
  head_width: null
  head_out: 4
train:
  objective: simclr
  batch_size: 4
  chunk_size: null
  epochs: 7
  steps: 12
  temperature: 0.2
  clip_norm: null
  clip_each: false
  freeze_encoder: false
  label_fraction: 1.0
  target: auto
  split_tags: null
  class_weight: []
  batch_norm: global
  device: cpu
  precision: fp64
  compile: auto
  compress_gradients: false
  deterministic: false
method: {}
optim:
  name: adamw
  lr: 0.005
  lr_scaling: none
  warmup_epochs: 0.5
  final_lr_scale: 0.0
  layer_decay: 1.0
  bias_lr_scale: 1.0
  weight_decay: 1.0e-06
  final_weight_decay: null
  decay_biases: false
  momentum: 0.9
  beta2: 0.999
  lr_in_momentum: true
  nesterov: false
checkpoint:
  every_minutes: 15.0
  every_steps: null
  keep: null
  keep_every_epochs: null
eval:
  enabled: false
  every_epochs: null
  bank_size: 50000
  batch_size: 256
  online_probe: true
log:
  every_steps: 1
  trackers: []
  report: false
  profile_steps: 0
