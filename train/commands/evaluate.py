"""`hpc evaluate`: score a model or a sweep's runs, alone or on several ranks."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.settings import yaml_reader
from hpc.state import best, scores
from hpc.storage import files
from pipelines.config import asked_of
from pipelines.formats import patterns
from train.commands import arguments, models, outputs
from train.data import facts
from train.data.named_models import Model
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
    has_data = not is_bare or "data.path" in given  # Otherwise that would be the demo set.
    has_val = [has_data and model.settings.data.validation is not None for model in found]
    lacks_a_bank = not has_data and {"data.val_path", "data.val_fraction"} & given.keys()
    if lacks_a_bank or not all(
        x or m.settings.eval.sets for m, x in zip(found, has_val, strict=True)
    ):
        raise InputError(
            "there is nothing to score on. Pass data.val_path=FOLDER or data.val_fraction=0.2, or "
            "eval.sets.NAME.path=FOLDER.\nUnless the model is a run whose images have labels, the "
            "first two also need data.path."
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
        return _evaluate(args, found, has_val, is_bounded="eval.bank_size" in given)

    for model, is_scored in zip(found, has_val, strict=True):
        if is_scored:
            model.settings.check_labels(scoring=True)
        model.settings.check_sets()
    shown = [path for model in found for path in (*model.paths, *model.settings.input_paths())]
    shown = [*dict.fromkeys(shown), *(out.absolute().parent for out in written)]
    return models.submit(found[0], args, shown)


def _evaluate(
    args: argparse.Namespace, found: list[Model], has_val: list[bool], *, is_bounded: bool
) -> int:
    from train.data.sets import Data
    from train.distributed import world
    from train.evaluation import held_out, scoring

    def opened(settings: TrainingRecipe, with_its_own: bool) -> Data:
        if with_its_own:
            return Data.open(settings, scoring=True, device=bound.device)
        return Data.of_named_sets(settings, bound.device)

    first = found[0].settings
    with process.exit_on_failure():
        place, bound = world.take_place(first)
        data = opened(first, has_val[0])
        same = first.shared_settings() | data.identity()
        with world.join(first, place, bound, same=same, rendezvous=args.rendezvous) as ranks:
            for model, with_its_own in zip(found, has_val, strict=True):
                if model is not found[0]:
                    data = opened(model.settings, with_its_own)
                data = data.as_on_rank_zero(ranks)
                network, step = models.network_of(model, data.recipe, ranks)
                bank_size = model.settings.eval.bank_size if is_bounded else sys.maxsize
                staged = data.on_this_node(ranks)
                wants_them = network.model.classifies or (step and model.settings.eval.sets)
                learned = _learned_from(model, staged) if wants_them else None
                selector = held_out.Selector(data.recipe, network.model, ranks, learned)
                chosen = [selector.select(each, bank_size) for each in staged.sets]
                result = scoring.score(network, data.recipe, ranks, chosen)
                if place.rank == 0:
                    result.note("view", _other_input(args) * bool(model.folder))
                    if model.folder and not step:
                        scoring.note_the_start(result, model.settings)
                    log.info(f"{model.name}:")
                    _tell(result, data, step, model)
                    _write(args, model, result, step, is_bounded=is_bounded)
                ranks.wait()
    return DONE


def _learned_from(model: Model, data: Any) -> Any:
    """Return the images that trained a run, or None if they are gone. They may be data.path."""
    from train.data.sets import Data

    assert model.folder
    own = facts.load_recipe(str(model.folder.as_trained(model.step).path), [])
    if data.val is not None and _images(own) == _images(model.settings):
        return data.train
    path = own.data.path
    is_there = not isinstance(path, Path) or path.exists() or patterns.is_pattern(path)
    return Data.open(own, scoring=False, as_begun=True).train if is_there else None


def _images(settings: TrainingRecipe) -> object:
    data = settings.data
    return data.path, data.val_fraction, data.choices_for("train")


def _other_input(args: argparse.Namespace) -> str:
    """A score under other settings than the run's own is not to be taken for the run's."""
    given = yaml_reader.from_overrides(args.overrides, TrainingRecipe)
    return "".join(f", {key}={given[key].text}" for key in given if key.startswith(_INPUT_KEYS))


def _tell(result: Any, data: Any, step: int, model: Model) -> None:
    """A score that has chosen the checkpoint is marked as such, in its file too."""
    from pipelines.decoding.images import warn_of
    from train.evaluation import scoring
    from train.monitoring import data_notes

    earlier = scores.of_run(model.folder) if model.folder else []
    for scored, own in zip(data.sets, scores.by_set(result.record(step)).values(), strict=True):
        if scored.name:
            data_notes.tell_of_a_set(scored, data.recipe)
        elif data.sides:
            data_notes.tell_of("data.path", data.val, data.recipe.views, "train")
        else:
            data_notes.tell_of("data.val_path", data.val, data.recipe.views, "val")
        for line in scoring.in_words(own, earlier):
            log.info(line)
        log.info(f"They are {scores.basis_in_words(own)}.")
        if model.folder and scores.has_chosen(own, model.folder.best()):
            result.about |= scores.in_set(scored.name, {"chose_checkpoint": True})
            log.info(f"This set {best.FLATTERS}")
        log.info(scoring.table(own))
    for bad in result.bad.values():
        warn_of(bad)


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
        has_none = not (own.data.validation or own.eval.sets or folder.scores.exists())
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
        data.ignore_label,
        settings.eval.network,
        settings.eval.sets,
        settings.train.label_fraction,
    )
