"""The networks that can be an encoder: ours, other libraries', released ones and the user's own.

The heads and losses that train them are in `train.methods`.
"""
