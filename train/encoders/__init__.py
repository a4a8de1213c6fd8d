"""The networks that can be an encoder, with an adapter for each model library.

The heads and losses that train them are in `train.methods`.
"""
