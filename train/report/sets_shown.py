"""What a run's report shows of each scored set: examples, confusion, and masks."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageOps

from hpc.state.scores import Score
from pipelines import pictures
from train.data.sets import Data
from train.report import charts

SIDE, MASK_SIDE = 84, 160


@dataclass
class Shown:
    score: Score
    details: dict[str, Any]
    predictor: str = ""
    """The key of the details whose examples are shown."""

    examples: list[dict[str, Any]] = field(default_factory=list)
    confusion: str = ""
    weakest: list[int] = field(default_factory=list)
    colors: list[str] = field(default_factory=list)


def of(score: Score, data: Data | None) -> Shown:
    shown = Shown(score, details := score.get("details", {}))
    shown.predictor = next((x for x in ("classifier", "linear", "masks") if x in details), "")
    if not shown.predictor:
        return shown
    own, has_masks = details[shown.predictor], shown.predictor == "masks"
    thumbnails = _thumbnails(own["examples"], score["set"], data, MASK_SIDE if has_masks else SIDE)
    shown.examples = [
        each | {"picture": picture}
        for each, picture in zip(own["examples"], thumbnails, strict=False)
    ]
    if has_masks:
        shown.colors = charts.class_colors(len(details["classes"]))
        for each in shown.examples:
            each |= {key: _in_colors(each[key], shown.colors) for key in ("truth", "predicted")}
    else:
        shown.confusion = charts.confusion(own["confusion"], details["classes"])
        present = [number for number, count in enumerate(own["support"]) if count]
        shown.weakest = sorted(present, key=own["f1"].__getitem__)
    return shown


def _thumbnails(
    examples: list[dict[str, Any]], name: str, data: Data | None, side: int
) -> list[Image.Image]:
    """There are none if the scores are of other images than the set has now."""
    if not (data and (scored := next((each for each in data.sets if each.name == name), None))):
        return []
    source, pixels = scored.val, scored.pixels or data.recipe.views.pixels
    are_at_hand = all(
        each["image"] < len(source) and each.get("name") in (None, source.name(each["image"]))
        for each in examples
    )
    return [pictures.thumbnail(source, x["image"], side, pixels) for x in examples if are_at_hand]


def _in_colors(stored: str, colors: list[str]) -> Image.Image:
    """Pixels that are ignored are black."""
    numbers = np.asarray(Image.open(io.BytesIO(base64.b64decode(stored))))
    palette = np.array([ImageColor.getrgb(each) for each in ("black", *colors)], np.uint8)
    picture = Image.fromarray(palette[numbers])
    return ImageOps.pad(picture, (MASK_SIDE, MASK_SIDE), Image.Resampling.NEAREST, color="white")
