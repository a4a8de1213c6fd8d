"""A model's files: fetching them from the hub, and reading its weights and its preprocessing."""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from hpc.errors import InputError
from hpc.process import credentials
from hpc.storage import files
from train.encoders.libraries.huggingface.network import architecture

# At each retry it logs the address, which may be a mirror's with a password.
logging.getLogger("huggingface_hub.utils._http").addFilter(credentials.hide_in)

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
JOINT_PROCESSOR = "processor_config.json"
"""A model with two towers may keep its image processor in here."""

CONVNEXT_STRETCHES_FROM = 384

_NO_PART_OF_FEATURES = r"(^|\.)(pooler\.|(mask_token|position_ids|logit_scale|logit_bias)$)"


def is_a_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read(folder: Path) -> dict[str, Tensor]:
    """Return the encoder's weights in a folder, under the names that this transformers gives them.

    Those that the files lack are left out, where the library would make them random.
    """
    quiet()
    kind, settings = architecture(files.read_json(folder / CONFIG), folder)
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with torch.random.fork_rng([]):
            model, found = kind.from_pretrained(folder, config=settings, **options)
    except Exception as error:  # A damaged file raises whatever its format's reader has.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers can't load {folder}: {cause}") from None
    misfits = [f"has another shape for {name}" for name, *_ in found["mismatched_keys"]]
    misfits += [
        f"has no place for {name}" for name in found["unexpected_keys"] if _is_part_of(model, name)
    ]
    if misfits:
        raise InputError(f"the weights in {folder} don't fit its {CONFIG}, which {min(misfits)}.")
    return {name: x for name, x in model.state_dict().items() if name not in found["missing_keys"]}


def _is_part_of(encoder: Any, name: str) -> bool:
    """Whether a tensor is the encoder's, and not of a head, a decoder or a text tower beside it."""
    tops = {key.partition(".")[0] for key in encoder.state_dict()}
    tops |= {encoder.base_model_prefix, "vision_model", "encoder"}
    top, dot, _ = name.partition(".")
    return (top in tops or not dot) and not re.search(_NO_PART_OF_FEATURES, name)


def processor_in(folder: Path) -> dict[str, Any]:
    own, joint = (
        json.loads(files.read_or_empty(folder / name) or "{}")
        for name in (PROCESSOR, JOINT_PROCESSOR)
    )
    return dict(own or joint.get("image_processor", {}))


def view_of(processor: dict[str, Any]) -> tuple[int | None, float | Literal["whole"] | None]:
    """Return the size of a processor's views, and how much of an image's shorter side they show."""
    given = processor.get("size")
    resized, cropped = _side(given), _side(processor.get("crop_size"))
    if not resized or processor.get("do_resize") is False:
        return None, None
    if cropped and processor.get("do_center_crop", True):
        return cropped, min(cropped / resized, 1.0)
    if "crop_pct" in processor:  # ConvNeXt's processor, which ResNets have too.
        is_cropped = resized < CONVNEXT_STRETCHES_FROM
        return resized, (processor["crop_pct"] or 0.875) if is_cropped else "whole"
    keeps_shape = isinstance(given, dict) and given.get("shortest_edge")
    return resized, 1.0 if keeps_shape else "whole"


def _side(size: Any) -> int | None:
    side = size.get("shortest_edge") or size.get("height") if isinstance(size, dict) else size
    return side if isinstance(side, int) else None


def files_on_the_hub(repository: str) -> list[Path]:
    """Return all of a model's files from one commit, by way of Hugging Face's own cache.

    They are asked for one by one, because `snapshot_download` lists them with no timeout.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    config = Path(hf_hub_download(repository, CONFIG))
    commit = config.parent.name

    def get(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=commit))

    def if_published(file: str) -> list[Path]:
        """A file that can't be reached is an error. Only the hub can say that there is none."""
        if try_to_load_from_cache(repository, file, revision=commit) is not _CACHED_NO_EXIST:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return [get(file)]
        return []

    found = [config, *(if_published(PROCESSOR) or if_published(JOINT_PROCESSOR))]
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if whole := if_published(weights):
            return found + whole
        if index := if_published(f"{weights}.index.json"):
            shards = set(files.read_json(index[0])["weight_map"].values())
            return [*found, *index, *map(get, sorted(shards))]
    raise LookupError("it has no weights for transformers")


def quiet() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
