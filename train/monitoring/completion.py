"""After the last step, rank 0 logs a summary, writes the report and closes the trackers."""

import logging
import tempfile
from pathlib import Path

from hpc.process import heartbeat
from hpc.state import best, comparing
from hpc.storage.runfolder import RunFolder
from train.checkpoints import export, trained
from train.data.sets import Data
from train.distributed.world import World
from train.learning.learner import Learner
from train.monitoring.monitor import Monitor
from train.trackers import results_of

log = logging.getLogger(__name__)


def wrap_up(
    folder: RunFolder, data: Data, learner: Learner, monitor: Monitor, world: World
) -> None:
    assert monitor.journal
    recipe = data.recipe
    if recipe.eval.sets and (table := comparing.of_run(folder)):
        log.info("\n".join(["", *table.lines()]))
    if verdict := best.in_words(folder):
        log.info(verdict)

    with tempfile.TemporaryDirectory(prefix="simclr-hpc-") as scratch:
        try:
            if recipe.log.report:
                heartbeat.beat("writing the report", alone=True)
                from train import report  # matplotlib takes a second to load.

                # Rank 0 can't run a sharded model alone.
                network = None if learner.network.parallel.is_sharded else learner.network
                figures = report.write(folder.report, folder, data, network, world.threads)
                log.info(f"Report: {folder.report}")
                for name, svg in figures.items():
                    Path(scratch, f"{name}.svg").write_text(svg)
            if "mlflow" in recipe.log.trackers:
                out = Path(scratch, "encoder.safetensors")
                export.write(out, *trained.load(folder, learner.step))
        except Exception as error:  # The training is safe, and must not count as failed.
            log.warning(f"the report could not be written: {error!r}\nTry `hpc report`.")
        monitor.journal.trackers.close(results_of(folder, Path(scratch)))
