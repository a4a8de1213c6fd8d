"""Training: models, losses, optimisers, checkpoints and evaluation.

`loop.py` is the training loop, and the sub-packages hold what it calls.
"""
