# Go on training a released DINOv2 on bright-field slides, which are cut into tiles on the fly.
#
#   python -m hpc.submit adapt-slides.yaml data.path=SLIDES

extends: adapt.yaml

data:
  tile_size: 256
  tile_resolution: 0.5           # microns, which is 20x

views:
  vertical_flip_probability: 0.5 # a slide has no up or down
  quarter_turns: true
  stain_jitter: 0.1
  color_jitter: [0.2, 0.2, 0.1, 0.02]
  gray_probability: 0.0          # the stains' colours carry the meaning
  eval_crop: 1.0
