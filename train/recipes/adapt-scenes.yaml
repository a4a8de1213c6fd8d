# Go on training a released DINOv2 on satellite or aerial scenes, with any number of bands.
#
#   python -m hpc.submit adapt-scenes.yaml data.path=SCENES
#
# To mix sensors, set data.tile_resolution, such as to 10 for metres.

extends: adapt.yaml

data:
  tile_size: 256
  tile_min_content: 0.9

views:
  vertical_flip_probability: 0.5 # seen from above, there is no up or down
  quarter_turns: true
  color_probability: 0.0         # a band's value is a measurement
  gray_probability: 0.0
  blur_probability: 0.0
  eval_crop: 1.0

train:
  last_blocks: null              # the first layer must learn what each band means
