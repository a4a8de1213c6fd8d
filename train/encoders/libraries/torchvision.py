"""torchvision's classifiers, without their last layer."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from hpc.errors import InputError
from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer, class_token
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig, Pretrained


class Adapter(Encoder):
    changed: tuple[str, ...] = ()
    """The layers that differ from torchvision's own, apart from the last."""

    def build(self) -> Any:
        import torchvision

        name, views = self.config.backbone, self.views
        if name.startswith("vit_"):
            self.options = {"image_size": self.size}
        elif name in ("googlenet", "inception_v3"):
            # Their published weights expect another normalisation, which transform_input makes.
            published = isinstance(self.config.weights, Pretrained) and views.pixels.are_photos
            self.options = {
                "aux_logits": False,
                "init_weights": False,
                "transform_input": published,
            }
        try:
            network: Any = torchvision.models.get_model(name, **self.options)
        except AssertionError as error:
            raise InputError(f"views.size is {views.size}, but {name} says: {error}") from None
        first, *_, self.classifier = (
            part for part, x in network.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)
        )
        network.set_submodule(self.classifier, nn.Identity())
        if views.channels != 3:
            rgb: Any = network.get_submodule(first)
            shape = rgb.out_channels, rgb.kernel_size, rgb.stride, rgb.padding
            network.set_submodule(
                first, nn.Conv2d(views.channels, *shape, bias=rgb.bias is not None)
            )
            self.changed = (first,)
        if name.startswith("vit_") and self.config.release and self.config.release.built_size:
            network.forward, network.keeps_its_grid = partial(_at_any_size, network), True
        return network

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        layers: dict[str | None, nn.Module] = {self.classifier: head or nn.Identity()}
        layers |= {part: self.module.get_submodule(part) for part in self.changed}
        return [
            "import torchvision",
            "from torch.nn import Conv2d, Identity, Linear",
            f"model = torchvision.models.get_model({self._arguments(name=self.config.backbone)})",
            *(f"model.set_submodule({part!r}, {layer!r})" for part, layer in layers.items()),
            *self._resampling_lines(),
        ]

    def _resampling_lines(self) -> list[str]:
        """torchvision's ViT takes one size, so the positions are resampled as the weights load."""
        size = self.views.scored.size
        if self.options.get("image_size", size) == size:
            return []
        return [
            "from torch import empty",
            "from torchvision.models.vision_transformer import interpolate_embeddings",
            f"model.image_size, tokens = {size}, 1 + ({size} // model.patch_size) ** 2",
            "model.encoder.pos_embedding.data = empty(1, tokens, model.hidden_dim)",
            "model.register_load_state_dict_pre_hook(lambda vit, state, *_: "
            "state.update(interpolate_embeddings(vit.image_size, vit.patch_size, state)))",
        ]

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        if type(module).__name__ != "VisionTransformer" or not hasattr(module, "conv_proj"):
            return None
        stack, as_torchvision = module.encoder, hasattr(module, "keeps_its_grid")
        return Transformer(
            embedding=module.conv_proj,
            prefix=module.class_token + stack.pos_embedding[:, :1],
            positions=stack.pos_embedding[:, 1:],
            layers=[stack.dropout, *stack.layers, stack.ln],
            pool=class_token,
            antialias=not as_torchvision,
            aligns_corners=as_torchvision,
        )

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        steps = _weights(name).transforms()
        (size,), (resized,) = steps.crop_size, steps.resize_size
        crop = min(size / resized, 1.0)
        return Release(backbone=config.backbone, size=size, crop=crop, built_size=size)

    @staticmethod
    def published(name: str) -> Any:
        import torchvision

        return torchvision.models.get_model(name.partition(".")[0], weights=_weights(name))


def _weights(name: str) -> Any:
    import torchvision

    backbone, _, version = name.partition(".")
    choices = torchvision.models.get_model_weights(backbone).__members__
    if version not in choices:
        raise LookupError(f"torchvision has {', '.join(choices)}")
    return choices[version]


def _at_any_size(vit: nn.Module, views: Tensor) -> Tensor:
    parts = Adapter.transformer(vit)
    assert parts is not None  # The compiler can't trace a dataclass's truth.
    return parts.features(views)
