"""Starting and supervising runs: recipes, run folders, Slurm and containers.

Nothing here imports torch or DALI, so it all runs on a login node.
"""

import os
from typing import Any

__version__ = "0.1.0"


def load_encoder(
    run: str | os.PathLike[str], step: int | str | None = None, network: str | None = None
) -> tuple[Any, Any]:
    """Return a run's encoder, in evaluation mode, and a function from an image to its input.

    `step` is a number or `best`. `network` is `teacher` or `student`, in place of the run's
    `eval.network`.
    """
    from hpc import catalog

    with catalog.own_packages():
        load = catalog.load("train.checkpoints.trained:load_encoder")
        encoder, preprocess = load(run, step, network)
    return encoder, preprocess
