"""`hpc preview`: a picture of the views that the model will see."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from PIL import ExifTags, Image

from hpc.errors import DONE, InputError
from hpc.settings import recipe
from pipelines import pictures
from pipelines.plan import Plan
from pipelines.stores.tiles.source import Tiles
from train.commands import outputs
from train.data import facts
from train.data.sets import Data
from train.monitoring import data_notes

MOST_IMAGES = 256
MAKER = "simclr-hpc preview"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe.add_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("preview.png"), help="the picture to write (preview.png)"
    )
    parser.add_argument("--images", type=int, default=16, metavar="N", help="how many images (16)")


def main(args: argparse.Namespace) -> int:
    if not 1 <= args.images <= MOST_IMAGES:
        raise InputError(f"--images is {args.images}, but must be from 1 to {MOST_IMAGES}.")
    outputs.check(args.out, _is_a_preview, ".png", ".jpg", ".jpeg", ".webp")
    settings = facts.load_recipe(args.recipe, args.overrides)
    data = Data.open(settings, scoring=False)
    count = len(data.train)
    plan = Plan(seed=settings.run.seed, images=count, batch_size=count)
    if count >= settings.train.batch_size:
        plan = data.plan()
    plan = replace(plan, batch_size=min(count, max(plan.batch_size, args.images)))
    data_notes.tell(data)
    loader = data.loader(data.train, torch.device("cpu"), torch.get_num_threads())
    (exif := Image.Exif())[ExifTags.Base.Software] = MAKER
    page, above = pictures.sheet(loader, plan, args.images), ""
    if isinstance(data.train, Tiles):
        page = pictures.with_tile_maps(page, data.train, data.recipe.views.pixels)
        above = " Above them are a few files, dimmed where they give no tile."
    page.save(args.out, exif=exif)
    print(f"Wrote {args.out}: each image, and then its views.{above}")
    if legend := pictures.legend(data.recipe.views.pixels):
        print(legend)
    return DONE


def _is_a_preview(file: Path) -> bool:
    with Image.open(file) as image:
        return bool(image.getexif().get(ExifTags.Base.Software) == MAKER)
