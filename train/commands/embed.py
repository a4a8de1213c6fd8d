"""`hpc embed`: the features of any images, alone or on several ranks."""

import argparse
import logging
from pathlib import Path

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.settings import yaml_reader
from hpc.storage import files
from pipelines import formats
from pipelines.choices import NO_CHOICES, READING_KEYS, Choices
from pipelines.commands.arguments import add_source
from pipelines.formats import inputs, published
from pipelines.pixels import Pixels
from train.commands import arguments, models, outputs
from train.commands.models import Model
from train.data import facts
from train.distributed import process
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    add_source(parser, "IMAGES")
    arguments.add_overrides(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="the result")
    as_job.add_arguments(parser)
    arguments.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    # A recipe's own images are not read, so it may leave them open.
    is_recipe = Path(args.run).suffix in (".yaml", ".yml")
    path = [f"data.path={str(args.source).replace('$', '$$')}"] * is_recipe
    model = models.named(str(args.run), [*path, *args.overrides], args.step)
    settings = model.settings
    outputs.check(args.out, outputs.is_features, ".npz")
    choices = _choices(args, settings)
    if Path(args.source).suffix != ".npy":  # Such a file may be one image, which the job decides.
        split: formats.Split = "train" if _holds_out(args, settings) else args.split
        inputs.quick_check("IMAGES", args.source, split, 1, choices)
    if not args.submit:
        return _embed(args, model)
    if not (isinstance(args.source, Path) or choices.is_users_own):
        published.fetch(args.source)
    shown = [
        *model.paths,
        args.out.absolute().parent,
        *formats.folders(args.source, args.split, choices),
    ]
    return models.submit(model, args, shown)


def _choices(args: argparse.Namespace, settings: TrainingRecipe) -> Choices:
    """The run's own choices are for its own images, and some for a set of the same kind."""
    data, given = settings.data, yaml_reader.from_overrides(args.overrides, TrainingRecipe)
    choices = settings.choices_for("val")
    if args.source in (data.path, data.val_path):
        return choices
    is_alike = Path(args.source).suffix == Path(data.path).suffix
    kept = {key.removeprefix("data.") for key in given}
    kept |= {"images"} if is_alike and (choices.bands or Path(data.path).suffix) else set()
    unset = {key: getattr(NO_CHOICES, key) for key in READING_KEYS if key not in kept}
    if choices.channel_axis == "auto":
        choices = choices._replace(channel_axis=settings.views.pixels.channel_axis)
    return choices._replace(**unset, bands=choices.bands * ("images" in kept))


def _holds_out(args: argparse.Namespace, settings: TrainingRecipe) -> bool:
    """Without `--split val`, all of the run's own images are embedded."""
    data = settings.data
    return bool(data.val_fraction) and args.source == data.path and args.split == "val"


def _is_one_array(path: object, pixels: Pixels) -> bool:
    """An .npy file is one image if it is shaped like those that the model takes."""
    from pipelines.decoding.decoders import array_header

    if not (isinstance(path, Path) and path.suffix == ".npy" and path.is_file()):
        return False
    with path.open("rb") as file:
        shape, _, _ = array_header(file)
    if pixels.kind == "rows":
        return len(shape) == len(pixels.shape)
    return len(shape) == 2 or (len(shape) == 3 and pixels.bands in shape[::2])


def _embed(args: argparse.Namespace, model: Model) -> int:
    import numpy as np

    from pipelines.decoding.images import warn_of
    from pipelines.reading.holding_out import open_split
    from pipelines.reading.sources import open_source
    from train.data.settling import measured, sides_of
    from train.distributed import world
    from train.evaluation import features
    from train.monitoring import data_notes

    settings = model.settings
    with process.exit_on_failure():
        place, bound = world.take_place(settings)
        choices = _choices(args, settings)
        if not choices.format and _is_one_array(args.source, settings.views.pixels):
            choices = choices._replace(format="image")
        if _holds_out(args, settings):
            sides = sides_of(settings)
            source = open_split(args.source, "val", settings.data, choices, settings.run, sides)
        else:
            source = open_source(args.source, args.split, choices, settings.run)
        trained_on, settings = settings.views.pixels, measured(settings, source)
        if trained_on.asked is not None and settings.views.pixels.count != trained_on.count:
            raise InputError(
                f"the encoder takes {trained_on.count} channels, and these settings give "
                f"{settings.views.pixels.count}. data.channels can pick or repeat bands."
            )
        same = {"the list of images": source.fingerprint()}
        with world.join(settings, place, bound, same=same, rendezvous=args.rendezvous) as ranks:
            settings = facts.attached(settings, ranks.from_rank_zero(settings.views.pixels))
            network, _ = models.network_of(model, settings, ranks, args.step)
            found = features.compute(network, settings, source, np.arange(len(source)), ranks)
    if place.rank != 0:
        return DONE

    warn_of(found.bad)
    if not len(found.indices):
        raise InputError(f"no image of {args.source} can be embedded.")
    if (
        trained_on.asked
        and settings.views.pixels != trained_on
        and not settings.views.pixels.are_photos
    ):
        log.info("The settings differ from the run's, so these images were measured anew.")
    data_notes.tell_of("IMAGES", source, settings.views, args.split)
    with files.replacing(args.out) as file:
        np.savez(
            file,
            features=found.rows.float().numpy(),
            names=np.array([source.name(index) for index in found.indices.tolist()], str),
            labels=source.labels[found.indices].astype(np.int64),
            classes=np.array(source.classes, str),
        )
    log.info(
        f"Wrote {args.out}: {len(found.rows):,} images, {found.rows.shape[1]:,} features each, "
        f"from {network.model.scored_in_words}."
    )
    return DONE
