"""torchvision's ResNets, which can take small images and keep their last feature map."""

from torch import nn

from train.encoders.encoder import Start
from train.encoders.libraries.torchvision import Adapter as Torchvision


class Adapter(Torchvision):
    classifier = "fc"

    def build(self) -> nn.Module:
        import torchvision

        config, channels, layers = self.config, self.views.channels, dict[str, nn.Module]()
        resnet: nn.Module = torchvision.models.get_model(config.backbone, zero_init_residual=True)
        if config.small_stem:
            layers["conv1"] = nn.Conv2d(channels, 64, kernel_size=3, padding=1, bias=False)
            layers["maxpool"] = nn.Identity()
        elif channels != 3:
            layers["conv1"] = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
        if not config.pool:
            layers["avgpool"] = nn.Identity()
        self.changed = tuple(layers)
        for part, layer in {**layers, "fc": nn.Identity()}.items():
            resnet.set_submodule(part, layer)
        return resnet

    def start_as(self, start: Start) -> None:
        """SwAV's and DINO's residual branches start at full strength, and the others' at zero."""
        for layer in self.module.modules():
            if start != "usual" and isinstance(layer, nn.BatchNorm2d):
                nn.init.ones_(layer.weight)
