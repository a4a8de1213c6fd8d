"""Other tools' checkpoints as first weights."""

import argparse
import collections
import copy
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from omegaconf import OmegaConf

from hpc.errors import InputError
from hpc.settings import recipe
from train import methods
from train.checkpoints import weights

RESNET = torchvision.models.resnet18()
WANTED = {name: w for name, w in RESNET.state_dict().items() if not name.startswith("fc.")}
OTHER = {name: weight + 1 for name, weight in WANTED.items()}
NUMBERED = torch.nn.Sequential(*list(RESNET.children())[:-1]).state_dict()


def under(prefix, state=WANTED):
    return {prefix + name: weight for name, weight in state.items()}


def loaded(content, *overrides, **options):
    torch.save(content, "given.pth", **options)
    words = ["model.backbone=resnet18", "model.weights=given.pth", *overrides]
    method = methods.build(settings := recipe.load("byol.yaml", words))
    return method, weights.load_into(method, weights.read(settings.model))


LAYOUTS = {
    "state_dict.module.encoder_q": lambda: {
        "state_dict": under("module.encoder_k.", OTHER) | under("module.encoder_q.")
    },
    "state_dict.module.base_encoder": lambda: {
        "state_dict": under("module.momentum_encoder.", OTHER) | under("module.base_encoder.")
    },
    "teacher.backbone": lambda: {
        "student": under("module.backbone.", OTHER),
        "teacher": under("backbone."),
        "args": argparse.Namespace(lr=np.float64(0.1), out=Path("x")),
    },
    "classy_state_dict.base_model.model.trunk._feature_blocks": lambda: {
        "classy_state_dict": {"base_model": {"model": {"trunk": under("_feature_blocks.")}}}
    },
    "state_dict.backbone": lambda: {
        "state_dict": under("backbone_momentum.", {k: w + 1 for k, w in NUMBERED.items()})
        | under("backbone.", NUMBERED),
        "hyper_parameters": OmegaConf.create({"a": [1, {"b": 2}]}),
        "counts": collections.defaultdict(list, a=[np.arange(3)]),
    },
    "state_dict": lambda: {"model": "resnet18", "state_dict_ema": OTHER, "state_dict": WANTED},
    "model.encoder": lambda: {"model": under("teacher.encoder.", OTHER) | under("encoder.")},
    "net": lambda: {"net": WANTED | under("ema.", OTHER)},
    "model_state_dict": lambda: {"epoch": 1, "model_state_dict": under("_orig_mod.")},
}


@pytest.mark.parametrize("part", LAYOUTS)
def test_the_encoder_is_found_and_named_and_the_teacher_starts_from_it(part):
    method, words = loaded(LAYOUTS[part]())
    assert words.partition(". ")[0] == f", from their part {part}"
    torch.testing.assert_close(method.encoder.state_dict(), WANTED)
    torch.testing.assert_close(method.teacher.encoder.state_dict(), WANTED)


def test_another_part_is_offered_and_can_be_chosen():
    content = LAYOUTS["teacher.backbone"]()
    assert "model.weights_part can choose student.module.backbone" in loaded(content)[1]
    method, _ = loaded(content, "model.weights_part=student")
    torch.testing.assert_close(method.encoder.state_dict(), OTHER)
    with pytest.raises(InputError, match=r"The file has student.module.backbone, teacher"):
        loaded(content, "model.weights_part=pupil")


def test_a_file_from_before_torch_1_6_loads():
    content = {"state_dict": WANTED, "args": argparse.Namespace(lr=0.1)}
    method, _ = loaded(content, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(method.encoder.state_dict(), WANTED)


@pytest.mark.usefixtures("lightly")
def test_a_checkpoint_that_lightning_wrote_loads():
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.model = copy.deepcopy(RESNET)

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Module(argparse.Namespace(lr=1)))
    trainer.save_checkpoint("last.ckpt")
    settings = recipe.load("simclr.yaml", ["model.backbone=resnet18", "model.weights=last.ckpt"])
    weights.load_into(method := methods.build(settings), weights.read(settings.model))
    torch.testing.assert_close(method.encoder.state_dict(), WANTED)


class Calls:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, (Path("ran"),)


@pytest.mark.parametrize("new_format", [True, False])
def test_no_function_that_a_pickle_names_is_run(new_format):
    content = {"state_dict": WANTED, "args": Calls(logging.FileHandler)}  # It would make the file.
    if new_format:
        loaded(content)
        content["args"] = Calls(os.mkdir)  # torch refuses this module outright.
    with pytest.raises(InputError, match="holds more than tensors"):
        loaded(content, _use_new_zipfile_serialization=new_format)
    assert not Path("ran").exists()


def test_position_embeddings_are_resampled_as_timm_does_it():
    timm = pytest.importorskip("timm")
    given = timm.create_model("test_vit", num_classes=0).state_dict()
    method, _ = loaded(given, "model.backbone=timm/test_vit", "views.size=64")
    expected = timm.layers.resample_abs_pos_embed(given["pos_embed"], [4, 4])
    torch.testing.assert_close(method.encoder.pos_embed, expected)
