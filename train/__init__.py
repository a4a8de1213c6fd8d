"""Models, the loss, optimisers, the training loop, checkpoints and evaluation."""
