"""The files that `hpc embed` writes: one .npz, or for tiles an HDF5 file for each slide."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from hpc.storage import files
from pipelines import extras
from pipelines.decoding.images import warn_of
from pipelines.stores.interface import Source
from pipelines.stores.tiles.source import Tiles
from train.commands import outputs
from train.distributed.world import World
from train.evaluation import features
from train.evaluation.features import Features
from train.network import Network
from train.settings.recipe import TrainingRecipe

MAKER = "simclr-hpc embed"


def write(out: Path, source: Source, network: Network, recipe: TrainingRecipe, world: World) -> int:
    """Return on rank 0 how many images were embedded. All ranks must call this."""

    def computed(some: Source) -> Features:
        found = features.compute(network, recipe, some, np.arange(len(some)), world)
        warn_of(found.bad)
        return found

    if out.suffix.lower() == ".npz" or not isinstance(source, Tiles):
        source = source.in_full() if isinstance(source, Tiles) else source
        if len((found := computed(source)).indices):
            with files.replacing(out) as file:
                np.savez(file, **_arrays(source, found))
        return len(found.indices)
    extras.need("h5py", "HDF5")
    paths, count = _for_each_file(out, source), 0
    for path in paths:
        outputs.check_nothing_is_lost(path, _is_ours)
    for number, path in enumerate(paths):
        one = source.in_full(slice(number, number + 1))
        if len((found := computed(one)).indices):
            _write_hdf5(path, one, found)
        count += len(found.indices)
    return count


def _arrays(source: Source, found: Features) -> dict[str, Any]:
    indices = found.indices.tolist()
    arrays = {
        "features": found.rows.float().numpy(),
        "names": np.array([source.name(index) for index in indices], str),
        "labels": source.labels[found.indices].astype(np.int64),
        "classes": np.array(source.classes, str),
    }
    if not isinstance(source, Tiles):
        return arrays
    cells = [source.cell(index) for index in indices]
    return arrays | {
        "files": np.array([source.scene(cell.file).paths[0] for cell in cells], str),
        "coords": np.array([x.grid.corner(x.row, x.column) for x in cells], np.int64),
        "planes": np.array([cell.plane for cell in cells], np.int64),
    }


def _for_each_file(out: Path, source: Tiles) -> list[Path]:
    """Tools expect one folder of files that are named as the slides are. Only if two slides have
    the same name are their folders and endings kept."""
    whole = source.whole_files
    paths = [Path(whole.name(at)) for at in range(len(whole))]
    names = [Path(path.stem.removesuffix(".ome")) for path in paths]
    if len({*names}) < len(names):
        top = os.path.commonpath([os.path.normpath(path.parent) for path in paths])
        names = [Path(os.path.relpath(path, top)) for path in paths]
    return [out / f"{name}.h5" for name in names]


def _write_hdf5(path: Path, source: Tiles, found: Features) -> None:
    """`source` has the tiles of one file."""
    arrays, first = _arrays(source, found), source.cell(0)
    scene = source.scene(first.file)
    with extras.need("h5py", "HDF5").File(content := io.BytesIO(), "w") as file:
        file.update({name: arrays[name] for name in ("features", "coords", "planes", "labels")})
        file.attrs.update(made_by=MAKER, classes=list(source.classes))
        sides = {"patch_size": scene.tiling.size, "patch_size_level0": round(first.grid.tile_width)}
        file["coords"].attrs.update(sides)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as output:
        output.write(content.getbuffer())


def _is_ours(path: Path) -> bool:
    with extras.need("h5py", "HDF5").File(path, "r", locking=False) as file:
        return bool(file.attrs.get("made_by") == MAKER)
