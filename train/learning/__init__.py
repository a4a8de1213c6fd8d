"""One training step: forward, backward, chunks, the optimiser and compiling.

`learner.py` takes the step, and the losses are in `train.methods`.
"""
