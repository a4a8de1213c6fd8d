"""Measuring how good the features are, by kNN, linear probes and signs of collapse.

Nothing here changes the model's weights.
"""
