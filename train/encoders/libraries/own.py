"""A network that a function of the user's own returns."""

from torch import Tensor, nn

from hpc.errors import InputError
from hpc.state import user_code
from train.encoders.encoder import Encoder


class Adapter(Encoder):
    def build(self) -> nn.Module:
        name, views = self.config.backbone, self.views
        function = user_code.load("model.backbone", name, self.run)
        taken = user_code.parameters_of(function)
        # With photos, an argument that has a default may mean something else, such as a width.
        self.options = {
            key: value
            for key, value in (("channels", views.channels), ("shape", views.shape))
            if key in taken
            and (taken[key].default is taken[key].empty or not views.pixels.are_photos)
        }
        if not isinstance(network := function(**self.options), nn.Module):
            raise InputError(f"model.backbone is {name}, which must return a torch.nn.Module.")
        if views.kind == "none":
            network.register_forward_pre_hook(_contiguous)
        return network

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        call = f"pkgutil.resolve_name({self.config.backbone!r})({self._arguments()})"
        return ["import pkgutil", f"model = {call}"]


def _contiguous(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Rows that are shaped like images would otherwise come with their channels last in memory."""
    return inputs[0].contiguous(), *inputs[1:]
