"""Our way through each library's ViT, against that library's own."""

import pytest
import torch
import torchvision

from train.encoders.libraries import transformer_in

timm = pytest.importorskip("timm")


def through_the_parts(encoder, views):
    return transformer_in(encoder).features(views)


def shaken(encoder):
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return encoder.eval()


@pytest.mark.parametrize("size", [32, 16, 48])
@pytest.mark.parametrize(
    "options",
    [{}, {"reg_tokens": 2, "no_embed_class": True}, {"class_token": False, "global_pool": "avg"}],
    ids=str,
)
def test_timms_at_any_size(options, size):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    vit = timm.models.VisionTransformer(**shape, **options, num_classes=0, dynamic_img_size=True)
    views = torch.randn(2, 3, size, size)
    torch.testing.assert_close(through_the_parts(shaken(vit), views), vit(views))


def test_torchvisions():
    vit = torchvision.models.VisionTransformer(32, 8, 2, 2, hidden_dim=16, mlp_dim=16)
    vit.heads, views = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(through_the_parts(shaken(vit), views), vit(views))
