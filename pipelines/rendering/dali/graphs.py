"""DALI's graphs. Each is the same on a GPU and a CPU, and draws no numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, pipeline_def, types

from pipelines.rendering.dali.decoding import Hints, decoded
from pipelines.rendering.interface import Order, OrderShape
from pipelines.rendering.views import Views


def _parameters(shape: OrderShape) -> list[str]:
    color, blur = ["color", "lift"], ["blur_sigma", "blur_window"]
    optional = color * shape.recolored + blur * shape.blurred + ["solarize"] * shape.solarized
    return ["start", "end", "flip", *optional]


def inputs_of(order: Order[Views], shape: OrderShape) -> list[Any]:
    box = order.views.box
    given = vars(order.views) | {"start": box[..., :2], "end": box[..., 2:]}
    images = [sample.data for sample in order.samples]
    are_alike = not shape.encoded and len({image.shape for image in images}) == 1
    return [np.stack(images) if are_alike else images] + [
        np.ascontiguousarray(given[name][:, view])
        for view in range(len(shape.sizes))
        for name in _parameters(shape)
    ]


@pipeline_def(enable_conditionals=True)  # type: ignore[untyped-decorator]
def graph(inputs: Iterator[list[Any]], shape: OrderShape, hints: Hints) -> Any:
    names = _parameters(shape)
    count = 1 + len(shape.sizes) * len(names)
    image, *parameters = fn.external_source(
        inputs, num_outputs=count, layout=["" if shape.encoded else "HWC"]
    )
    image = decoded(image, shape.encoded, hints)
    rendered: list[Any] = []
    for first in range(0, len(parameters), len(names)):
        given = {name: parameters[first + number] for number, name in enumerate(names)}
        rendered.append(_view(image, shape.sizes[len(rendered)], shape, given))
    if shape.further:
        return fn.cat(*[fn.reshape(view, shape=[-1, 3], layout="WC") for view in rendered])
    return fn.stack(*rendered)


def _view(image: Any, size: int, shape: OrderShape, given: dict[str, Any]) -> Any:
    view = fn.resize(
        image,
        roi_start=given["start"],
        roi_end=given["end"],
        size=[size, size],
        interp_type=types.INTERP_CUBIC,
        antialias=True,
    )
    if shape.recolored:
        # The offset is added separately. As an argument of coord_transform, it would have to be on
        # the CPU.
        offset = fn.reductions.sum(fn.reductions.mean(view, axes=[0, 1]) * given["lift"])
        view = math.clamp(fn.coord_transform(view, M=given["color"]) + offset, 0.0, 255.0)
    if shape.blurred:  # noqa: SIM102 (the inner one becomes a branch of the graph)
        if given["blur_window"] > 1:
            view = fn.gaussian_blur(
                view, sigma=given["blur_sigma"], window_size=given["blur_window"]
            )
    if shape.solarized:
        # This needs no branch: for a view that stays as it is, both values are its own.
        view = math.min(view, view + given["solarize"] * (255.0 - 2.0 * view))
    return fn.crop_mirror_normalize(
        view, mirror=given["flip"], mean=shape.mean, std=shape.std, output_layout="HWC"
    )


@pipeline_def  # type: ignore[untyped-decorator]
def stage_one(files: Iterator[Any], shape: OrderShape, sides: Sequence[int], hints: Hints) -> Any:
    image = fn.external_source(files, layout="" if shape.encoded else "HWC")
    image = decoded(image, shape.encoded, hints)
    return tuple(fn.resize(image, size=[side, side], antialias=True) for side in sides)


@pipeline_def  # type: ignore[untyped-decorator]
def stage_two(levels: int, size: int, on_gpu: bool) -> Any:
    device = "gpu" if on_gpu else "cpu"
    windows = [
        fn.warp_affine(
            fn.external_source(name=f"level{number}", device=device, no_copy=True),
            matrix=fn.external_source(name=f"matrix{number}"),
            size=[size, size],
            fill_value=0,
            dtype=types.FLOAT,
        )
        for number in range(levels)
    ]
    return fn.cat(*windows, axis=2)
