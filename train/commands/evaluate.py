"""`hpc evaluate`: score a model or a sweep's runs, alone or on several ranks."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any, cast

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.settings import yaml_reader
from hpc.state import scores
from hpc.storage import files
from pipelines.config import asked_of
from pipelines.formats import Split, patterns
from train.commands import arguments, models, outputs
from train.commands.models import Model
from train.data import facts
from train.distributed import process
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

_INPUT_KEYS = (
    "views.mean", "views.std", "data.channel", "data.range", "data.nodata", "model.",
    "eval.network",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, " or a sweep's")
    arguments.add_overrides(parser)
    parser.add_argument("--out", type=Path, help="a file for the scores, in place of eval.json")
    parser.add_argument("--predictions", type=Path, metavar="FILE.npz", help="save all predictions")
    as_job.add_arguments(parser)
    arguments.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    found = models.in_folder(str(args.run), args.overrides, args.step)
    given = yaml_reader.from_overrides(args.overrides, TrainingRecipe)
    is_bare = not found[0].folder and not Path(args.run).suffix.startswith(".y")
    if any(model.settings.data.validation is None for model in found) or (
        is_bare and "data.path" not in given
    ):
        raise InputError(
            "there is nothing to score on. Pass data.val_path=FOLDER or data.val_fraction=0.2.\n"
            "Unless the model is a run whose images have labels, also pass data.path."
        )
    kinds = ((args.out, outputs.is_scores), (args.predictions, outputs.is_predictions))
    written = {out: is_replaceable for out, is_replaceable in kinds if out}
    for out, is_replaceable in written.items():
        outputs.check(out, is_replaceable)
    if args.out and args.out == args.predictions:
        raise InputError("--out and --predictions name the same file.")
    if written and found[1:]:
        raise InputError(
            "--out and --predictions are for one model. Each run keeps its own scores."
        )
    if not args.submit:
        return _evaluate(args, found, is_bounded="eval.bank_size" in given)

    for model in found:
        model.settings.check_labels(scoring=True)
    shown = [path for model in found for path in (*model.paths, *model.settings.input_paths())]
    shown = [*dict.fromkeys(shown), *(out.absolute().parent for out in written)]
    return models.submit(found[0], args, shown)


def _evaluate(args: argparse.Namespace, found: list[Model], *, is_bounded: bool) -> int:
    from train.data.sets import Data
    from train.distributed import world
    from train.evaluation import held_out, scoring

    first = found[0].settings
    with process.exit_on_failure():
        place, bound = world.take_place(first)
        data = Data.open(first, scoring=True, device=bound.device)
        same = first.shared_settings() | data.identity()
        with world.join(first, place, bound, same=same, rendezvous=args.rendezvous) as ranks:
            for model in found:
                if model is not found[0]:
                    data = Data.open(model.settings, scoring=True, device=bound.device)
                data = data.as_on_rank_zero(ranks)
                network, step = models.network_of(model, data.recipe, ranks, args.step)
                bank_size = model.settings.eval.bank_size if is_bounded else sys.maxsize
                staged = data.on_this_node(ranks)
                learned = _learned_from(model, args.step) if network.model.classifies else None
                chosen = held_out.select(staged, network.model, ranks, bank_size, learned=learned)
                result = scoring.score(network, staged, ranks, chosen)
                if place.rank == 0:
                    result.measured_on["view"] += _other_input(args) * bool(model.folder)
                    log.info(f"{model.name}:")
                    _tell(result, data, step)
                    _write(args, model, result, step, is_bounded=is_bounded)
                ranks.wait()
    return DONE


def _learned_from(model: Model, step: int | None) -> Any:
    """Return the images that trained a run, unless they are data.path or have moved there."""
    from train.data.sets import Data

    assert model.folder
    own = facts.load_recipe(str(model.folder.as_trained(step).path), [])
    path = own.data.path
    is_there = not isinstance(path, Path) or path.exists() or patterns.is_pattern(path)
    if _images(own) == _images(model.settings) or not is_there:
        return None
    return Data.open(own, scoring=False, as_begun=True).train


def _images(settings: TrainingRecipe) -> object:
    data = settings.data
    return data.path, data.val_fraction, data.choices_for("train")


def _other_input(args: argparse.Namespace) -> str:
    """A score under other settings than the run's own is not to be taken for the run's."""
    given = yaml_reader.from_overrides(args.overrides, TrainingRecipe)
    return "".join(f", {key}={given[key].text}" for key in given if key.startswith(_INPUT_KEYS))


def _tell(result: Any, data: Any, step: int) -> None:
    from pipelines.decoding.images import warn_of
    from train.evaluation import scoring
    from train.monitoring import data_notes

    key, split = ("data.path", "train") if data.sides else ("data.val_path", "val")
    data_notes.tell_of(key, data.val, data.recipe.views, cast(Split, split))
    warn_of(result.bad["train"] | result.bad["val"])
    log.info(f"Scores at step {step}: {scoring.in_words(result.summary)}")
    log.info(f"They are {scores.basis_in_words(result.record(step))}.")
    log.info(scoring.table(result.summary))


def _write(
    args: argparse.Namespace, model: Model, result: Any, step: int, *, is_bounded: bool
) -> None:
    import numpy as np

    record, out = result.record(step), args.out
    if out:
        files.write_json(out, record)
    if args.predictions:
        with files.replacing(args.predictions) as file:
            np.savez(file, allow_pickle=False, **result.predictions)
    if folder := model.folder:
        own = facts.load_recipe(str(folder.as_trained().path), [])
        is_own = args.step is None and not is_bounded and _measure(model.settings) == _measure(own)
        has_none = own.data.validation is None and not folder.scores.exists()
        try:
            out = out or scores.keep(folder, record, as_newest=is_own or has_none)
            scores.keep(folder, record, as_newest=False)
        except PermissionError:  # It is a colleague's run.
            log.warning(f"{folder.path} can't be written, so it does not keep these scores.")
    log.info(f"Written to {out}." if out else "To keep them, pass --out FILE.json.")


def _measure(settings: TrainingRecipe) -> object:
    """Return the settings that must be equal for two sets of scores to be comparable."""
    data = settings.data
    return (
        data.path,
        data.validation,
        data.val_fraction,
        data.choices,
        asked_of(data, settings.views),
        settings.views,
        settings.eval.network,
        settings.train.label_fraction,
    )
