"""An image that lacks a package is refused, and only by the recipes that need that package."""

import os
import sys
from pathlib import Path

import pytest

from hpc.errors import InputError
from hpc.node import contents
from hpc.node.contents import Contents
from hpc.settings import recipe
from hpc.tasks import launch
from train.settings import needs

EXTRAS = ["h5py", "imagecodecs", "mlflow", "pillow_heif", "pyarrow", "tifffile", "timm"]
EXTRAS += ["transformers", "wandb", "zarr"]
OLD_IMAGE = Contents(absent=EXTRAS, cuda="13.0")


def load(*overrides):
    for name in ("tiles/a/1.TIF", "phone/1.jpg", "phone/2.heic", "plain/1.jpg", "x.h5", "x.pq"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    return recipe.load("simclr.yaml", ["container.image=old.sif", *overrides])


@pytest.mark.parametrize(
    ("override", "lack"),
    [
        ("data.path=tiles", "tifffile, imagecodecs, needed by data.path"),
        ("data.val_path=phone", "pillow_heif, needed by data.val_path"),
        ("data.path=x.h5", "h5py, needed by data.path"),
        ("data.path=x.pq", "pyarrow, needed by data.path"),
        ("model.backbone=timm/resnet18", "timm, needed by model.backbone"),
        ("model.backbone=hf/facebook/dinov2-small", "transformers, needed by model.backbone"),
        ("log.trackers=[tensorboard, wandb]", "wandb, needed by log.trackers"),
    ],
)
def test_what_an_old_image_lacks_is_named_with_the_command_for_the_same_cuda(override, lack):
    with pytest.raises(InputError) as raised:
        needs.refuse_if_lacking(load(override), OLD_IMAGE)
    assert str(raised.value) == (
        f"container.image lacks {lack}. "
        "To fix it, build an image: python -m hpc image old-new.sif --cuda 13"
    )


def test_an_old_image_still_serves_what_needs_no_extra():
    needs.refuse_if_lacking(load("data.path=plain", "data.backend=dali"), OLD_IMAGE)
    tracked = load("log.trackers=[wandb]")
    needs.refuse_if_lacking(launch.side_job(tracked, "evaluate", "run"), OLD_IMAGE)
    with pytest.raises(InputError, match="lacks wandb"):
        needs.refuse_if_lacking(launch.side_job(tracked, "checkup", "run"), OLD_IMAGE)


def test_the_job_checks_for_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"lacks h5py.*hpc image old-new\.sif"):
        load("data.path=x.h5").check_packages()


@pytest.mark.parametrize("runtime", [None, "echo 'FATAL: no user namespaces'; exit 255", "sleep 9"])
def test_a_login_node_that_cannot_run_the_image_leaves_the_check_to_the_job(
    tmp_path, monkeypatch, runtime
):
    Path("old.sif").touch()
    if runtime:
        Path("apptainer").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{runtime}\n")
        Path("apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(contents, "TIME_LIMIT_S", 0.2)
    monkeypatch.setattr(contents.log, "info", (said := []).append)
    load("data.path=x.h5").check_image()
    assert said[0].startswith("The job will check the image's packages, since ")
