"""Training: models, losses, optimisers, checkpoints and evaluation.

`loop.py` is the training loop, and the sub-packages hold what it calls.
"""

import hpc  # noqa: F401 (it makes the old import paths work)
