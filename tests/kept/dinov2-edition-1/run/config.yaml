format_version: 1
run:
  dir: /srv/run
  name: dinov2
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
  path: demo
  val_path: null
  format: null
  root: null
  images: null
  labels: []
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
  size: 28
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
  groups:
    local:
      count: 2
      size: 14
      crop_area:
      - 0.15
      - 0.4
      flip_probability: null
      vertical_flip_probability: null
      quarter_turns: null
      color_strength: null
      color_jitter: null
      color_probability: null
      gray_probability: null
      blur_probability: null
      solarize_probability: null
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
  backbone: vit
  weights: auto
  weights_part: null
  drop_path: 0.0
  small_stem: false
  pool: true
  widths:
  - 16
  - 32
  - 64
  - 64
  strides:
  - 2
  - 2
  - 1
  - 2
  patch_size: 7
  vit_width: 8
  vit_depth: 1
  vit_heads: 2
  vit_positions: learned
  vit_layer_scale: null
  vit_pool: token
  head_layers: 2
  head_norm: false
  head_width: 8
  head_out: 4
train:
  objective: dinov2
  batch_size: 130
  chunk_size: null
  epochs: 20
  steps: 12
  temperature: 0.1
  clip_norm: 3.0
  clip_each: false
  freeze_encoder: false
  label_fraction: 1.0
  target: auto
  class_weight: []
  batch_norm: global
  device: cpu
  precision: fp64
  compile: auto
  compress_gradients: false
  deterministic: false
method:
  prototypes: '8'
  momentum: '0.95'
  teacher_temperature: '0.04'
  frozen_epochs: '0.05'
optim:
  name: adamw
  lr: 0.002
  lr_scaling: none
  warmup_epochs: 0.0
  final_lr_scale: 0.0
  layer_decay: 0.5
  bias_lr_scale: 1.0
  weight_decay: 0.1
  final_weight_decay: null
  decay_biases: false
  momentum: 0.9
  beta2: 0.999
  lr_in_momentum: true
  nesterov: false
checkpoint:
  every_minutes: 15.0
  every_steps: null
  keep: 2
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
