"""After the last step, rank 0 logs a summary, writes the report and closes the trackers."""

import logging
import tempfile
from pathlib import Path

from hpc.process import heartbeat
from hpc.state import scores
from hpc.storage import files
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
    kept = scores.of_run(folder)
    last = (files.read_json(folder.scores) or {}) if learner.step in monitor.scores else {}
    alike = (
        each for each in kept if each["step"] == 0 and scores.basis(each) == scores.basis(last)
    )
    if "linear_top1" in last and "linear_top1" in (first := next(alike, {})):
        gain = 100 * (last["linear_top1"] - first["linear_top1"])
        log.info(f"Linear accuracy changed by {gain:+.1f} points from step 0.")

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
