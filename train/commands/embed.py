"""`hpc embed`: the features of any images, alone or on several ranks."""

import argparse
import logging
from pathlib import Path

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.settings import yaml_reader
from pipelines import formats
from pipelines.choices import NO_CHOICES, READING_KEYS, Choices
from pipelines.commands.arguments import add_source
from pipelines.formats import inputs, published
from pipelines.pixels import Pixels
from train.commands import arguments, models, outputs
from train.data import facts
from train.data.named_models import Model, named
from train.distributed import process
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    add_source(parser, "IMAGES")
    arguments.add_overrides(parser)
    kinds = "an .npz file, or for tiles a folder, which gets an HDF5 file for each slide"
    parser.add_argument("--out", type=Path, required=True, help=kinds)
    as_job.add_arguments(parser)
    arguments.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    # A recipe's own images are not read, so it may leave them open.
    is_recipe = Path(args.run).suffix in (".yaml", ".yml")
    path = [f"data.path={str(args.source).replace('$', '$$')}"] * is_recipe
    model = named(str(args.run), [*path, *args.overrides], args.step)
    settings = model.settings
    if not (settings.data.tile_size and (args.out.is_dir() or not args.out.suffix)):
        outputs.check(args.out, outputs.is_features, ".npz")
    elif not args.out.absolute().parent.is_dir() or args.out.is_file():
        raise InputError(f"{args.out} can't be made a folder.")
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
    from pipelines.reading.holding_out import open_split
    from pipelines.reading.sources import open_source
    from train.commands import feature_files
    from train.data.settling import measured, sides_of
    from train.distributed import world
    from train.monitoring import data_notes

    settings = model.settings
    with process.exit_on_failure():
        place, bound = world.take_place(settings)
        choices = _choices(args, settings)
        is_told = choices.format or choices.tiling
        if not is_told and _is_one_array(args.source, settings.views.pixels):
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
            network, _ = models.network_of(model, settings, ranks)
            if place.rank == 0:
                now = settings.views.pixels
                if trained_on.asked and now != trained_on and not now.are_photos:
                    log.info(
                        "The settings differ from the run's, so these images were measured anew."
                    )
                data_notes.tell_of("IMAGES", source, settings.views, args.split)
            count = feature_files.write(args.out, source, network, settings, ranks)
    if place.rank == 0 and not count:
        raise InputError(f"no image of {args.source} can be embedded.")
    width = settings.views.per_scored_image * network.model.width
    log.info(
        f"Wrote {args.out}: {count:,} {'tiles' if choices.tiling else 'images'}, "
        f"{width:,} features each, from {network.model.scored_in_words}."
    )
    return DONE
