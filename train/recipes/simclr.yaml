# SimCLR on the built-in demo set, a sample of Fashion-MNIST. It runs as it is on a laptop.
#
# Change a setting with key=value on the command line, or in a file of your own that starts with
# "extends: simclr.yaml". `python -m hpc.submit simclr.yaml --dry-run` shows every key.

# Your cluster. With none of this set, Slurm gives you one GPU in its default partition.
# cluster:
#   partition: gpu
#   account: my-project
#   nodes: 2
#   gpus_per_node: 4
#   cpus_per_task: 8
#   time: 12:00:00               # a run that needs longer saves and requeues itself
#   setup:
#     - module load apptainer
# container:
#   image: $SCRATCH/simclr.sif   # from: python -m hpc image $SCRATCH/simclr.sif

# Your images. For photographs, also take the values that the comments below give.
data:
  path: demo                     # a folder of images, with or without class folders
  # val_path: $SCRATCH/val       # for scores; both folders then need class folders

views:
  size: 28                       # photographs: 224
  crop_area: [0.4, 1.0]          # photographs: [0.08, 1.0]
  color_strength: 0.5            # photographs: 1.0
  blur_probability: 0.0          # photographs: 0.5
  eval_crop: 1.0                 # photographs: 0.875

model:
  backbone: convnet              # photographs: resnet50
  head_layers: 2                 # photographs: 3
  head_out: 64                   # photographs: 128

train:
  batch_size: 128                # over all GPUs together; photographs: 256 to 4096
  epochs: 7                      # photographs: 100 or more
  temperature: 0.2               # photographs: 0.1

optim:
  name: adamw                    # photographs: lars
  lr: 0.005                      # photographs: 0.075
  lr_scaling: none               # photographs: sqrt
  warmup_epochs: 0.5             # photographs: 10

log:
  every_steps: 1                 # on GPUs: 10 or more
