"""torchvision's classifiers, without their last layer."""

from typing import Any

from torch import nn

from hpc.errors import InputError
from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer
from train.settings.model_config import Pretrained


class Adapter(Encoder):
    changed: tuple[str, ...] = ()
    """The layers that differ from torchvision's own, apart from the last."""

    def build(self) -> nn.Module:
        import torchvision

        name, views = self.config.backbone, self.views
        if name.startswith("vit_"):
            self.options = {"image_size": views.size}
        elif name in ("googlenet", "inception_v3"):
            # Their published weights expect another normalisation, which transform_input makes.
            published = isinstance(self.config.weights, Pretrained) and views.pixels.are_photos
            self.options = {
                "aux_logits": False,
                "init_weights": False,
                "transform_input": published,
            }
        try:
            network: nn.Module = torchvision.models.get_model(name, **self.options)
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
        return network

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        layers: dict[str | None, nn.Module] = {self.classifier: head or nn.Identity()}
        layers |= {part: self.module.get_submodule(part) for part in self.changed}
        return [
            "import torchvision",
            "from torch.nn import Conv2d, Identity, Linear",
            f"model = torchvision.models.get_model({self._arguments(name=self.config.backbone)})",
            *(f"model.set_submodule({part!r}, {layer!r})" for part, layer in layers.items()),
        ]

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        if type(module).__name__ != "VisionTransformer" or not hasattr(module, "conv_proj"):
            return None
        stack = module.encoder
        return Transformer(
            embedding=module.conv_proj,
            prefix=module.class_token + stack.pos_embedding[:, :1],
            positions=stack.pos_embedding[:, 1:],
            layers=[stack.dropout, *stack.layers, stack.ln],
            pool=lambda tokens: tokens[:, 0],
        )

    @staticmethod
    def published(name: str) -> Any:
        import torchvision

        backbone, _, version = name.partition(".")
        choices = torchvision.models.get_model_weights(backbone).__members__
        if version not in choices:
            raise LookupError(f"torchvision has {', '.join(choices)}")
        return torchvision.models.get_model(backbone, weights=choices[version])
