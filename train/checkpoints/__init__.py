"""Weights on disk: saving and restoring a run, its first weights, and exports.

The networks that hold them are in `train.encoders`.
"""
