"""`hpc export`: a run's encoder, as a file that needs no code of ours."""

import argparse
from pathlib import Path

from hpc.errors import DONE
from pipelines.commands.arguments import check_output
from train.commands import arguments
from train.distributed import process
from train.encoders import export, trained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    kinds = "a .pt, .safetensors or .onnx file, or a folder for a Hugging Face model"
    parser.add_argument("--out", type=Path, required=True, help=kinds)
    parser.add_argument("--classifier", action="store_true", help="keep a supervised last layer")


def main(args: argparse.Namespace) -> int:
    folder = arguments.trained_run(args)
    takes_folder = process.load_recipe(str(folder.path), []).model.backbone.startswith("hf/")
    if not takes_folder or args.out.suffix.lower() in export.SUFFIXES:
        check_output(args.out, *export.SUFFIXES)
    recipe, model, step = trained.load(folder, args.step)
    beside = export.write(args.out, recipe, model, step, classifier=args.classifier)
    print(f"Wrote step {step} to {args.out}. {beside} says how to build and feed the model.")
    return DONE
