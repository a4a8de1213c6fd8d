import pytest
import torch
import torchvision

from hpc.errors import InputError
from hpc.settings import recipe
from train.methods import build
from train.settings import torchvision_names


def model_of(*overrides):
    return build(recipe.load("simclr.yaml", overrides))


def test_the_small_stem_keeps_the_resolution():
    encoder = model_of("model.backbone=resnet18", "model.small_stem=true").encoder
    assert encoder.maxpool(encoder.conv1(torch.zeros(1, 3, 32, 32))).shape == (1, 64, 32, 32)


def test_the_foveated_model_has_the_published_shape():
    model = build(recipe.load("foveated-coco.yaml", ["data.path=demo"]))
    assert (model.encoder.conv1.in_channels, model.width) == (15, 8192)
    assert [tuple(each.shape) for each in model.head.parameters()] == [
        (1024, 8192),
        (1024,),
        (128, 1024),
        (128,),
    ]


def test_our_list_of_torchvisions_classifiers_is_torchvisions():
    assert sorted(torchvision_names.NAMES) == torchvision.models.list_models(torchvision.models)


@pytest.mark.parametrize(
    ("backbone", "width"),
    [
        ("squeezenet1_1", 512),
        ("mobilenet_v3_small", 1024),
        ("googlenet", 1024),
        ("timm/test_vit", 64),
    ],
)
def test_any_classifier_loses_its_last_layer(backbone, width):
    assert model_of(f"model.backbone={backbone}", "views.size=64").width == width


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("vit_b_32", "views.size is 28"),
        ("alexnet", "can't take views"),
        ("timm/nothing", "timm says"),
        ("no.such:net", "can't be imported"),
        ("builtins:dict", "must return a torch.nn.Module"),
    ],
)
def test_a_backbone_that_cannot_work_is_told_in_words(backbone, message):
    with pytest.raises(InputError, match=message):
        model_of(f"model.backbone={backbone}")
