"""`hpc export`: a run's encoder, as a file that needs no code of ours."""

import argparse
from pathlib import Path

from hpc.errors import DONE, InputError
from hpc.state import best
from hpc.storage.runfolder import RunFolder
from train.checkpoints import export, trained
from train.commands import arguments, outputs
from train.data import facts
from train.data.settling import description_of
from train.encoders.libraries import adapter_for

KEYS = ("eval.network", "views.eval_size", "views.eval_crop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help=", ".join(KEYS))
    kinds = "a .pt, .safetensors or .onnx file, or a folder for a Hugging Face model"
    parser.add_argument("--out", type=Path, required=True, help=kinds)
    parser.add_argument("--classifier", action="store_true", help="keep a supervised last layer")


def main(args: argparse.Namespace) -> int:
    folder, out = RunFolder.existing(args.run), args.out
    wanted = folder.require_checkpoint(args.step)
    if unused := [word for word in args.overrides if word.partition("=")[0] not in KEYS]:
        raise InputError(f"{unused[0]} would have no effect. export takes {', '.join(KEYS)}.")
    backbone = facts.load_recipe(str(folder.as_trained(wanted).path), []).model.backbone
    if adapter_for(backbone).has_folders and out.suffix.lower() not in export.SUFFIXES:
        outputs.check_nothing_is_lost(out, export.can_be_made_again)
    else:
        outputs.check(out, export.can_be_made_again, *export.SUFFIXES)
        outputs.check(description_of(out), export.is_a_description)
    recipe, model, step = trained.load(folder, wanted, args.overrides)
    beside = export.write(
        out, recipe, model, step, classifier=args.classifier, checkpoint=folder.checkpoint(step)
    )
    print(f"Wrote step {step} to {out}, with {model.scored_in_words}.")
    print(f"{beside} says how to build and feed the model.")
    if verdict := best.in_words(folder):
        print(verdict + "\n--step best exports that checkpoint." * (args.step is None))
    return DONE
