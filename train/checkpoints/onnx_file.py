"""Writing a network as ONNX, with a free batch size."""

import contextlib
import io
import json
import logging
import warnings
from typing import IO, Any

import torch
from torch import nn

from hpc.errors import InputError, MissingPackage


def write(
    file: IO[bytes], network: nn.Module, shape: tuple[int, ...], about: dict[str, Any]
) -> None:
    """`shape` is that of one input. The file carries `about` as its metadata `simclr-hpc`."""
    try:
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ModuleNotFoundError:
        raise MissingPackage("to write ONNX, run `pip install onnx onnxscript`.") from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    output = "logits" if about["classes"] else "features"
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program = torch.onnx.export(
                network.float().eval(), (torch.zeros(2, *shape),), input_names=["images"],
                output_names=[output], dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise InputError(f"torch can't write {about['backbone']} as ONNX: {cause}") from None
    assert program is not None
    for node in program.model.graph:  # Its notes quote the paths and lines of the source code.
        node.metadata_props.clear()
    program.model.metadata_props["simclr-hpc"] = json.dumps(about)
    file.write(program.model_proto.SerializeToString())
