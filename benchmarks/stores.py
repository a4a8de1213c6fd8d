"""A shuffled epoch of a chunked, compressed store, against reading it straight through.

python -m benchmarks.stores [GIGABYTES]
"""

import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from benchmarks.measuring import apart, heading, peak_growth_mb, row
from hpc.settings import recipe
from pipelines.reading.reader import Piece, Reader
from train.data.sets import Data

SHAPE, CHUNK, BATCH = (64, 64, 12), 100, 256


def chunks(count: int) -> list[np.ndarray]:
    """Smooth bands with some noise, which compress about as a satellite's do."""
    random = np.random.default_rng(0)
    coarse = random.integers(200, 4000, (CHUNK, 8, 8, 12)).repeat(8, 1).repeat(8, 2)
    return [(coarse + random.integers(0, 30, coarse.shape)).astype("u2")] * count


def hdf5(path: Path, count: int, own: tuple[int, ...] | bool = (CHUNK, *SHAPE)) -> None:
    with h5py.File(path, "w", rdcc_nbytes=2**29, rdcc_nslots=100_003) as file:
        array = file.create_dataset("x", (count * CHUNK, *SHAPE), "u2", chunks=own, compression=1)
        for at, chunk in enumerate(chunks(count)):
            array[at * CHUNK : (at + 1) * CHUNK] = chunk


def zarr_array(path: Path, count: int) -> None:
    shape = (count * CHUNK, *SHAPE)
    array = zarr.create_array(path, shape=shape, dtype="u2", chunks=(CHUNK, *SHAPE))
    for at, chunk in enumerate(chunks(count)):
        array[at * CHUNK : (at + 1) * CHUNK] = chunk


def parquet(path: Path, count: int) -> None:
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(chunks(1)[0])})
    with pq.ParquetWriter(path, table.schema) as file:
        for _ in range(count):
            file.write_table(table)


def npz(path: Path, count: int) -> None:
    header = {"descr": "<u2", "fortran_order": False, "shape": (count * CHUNK, *SHAPE)}
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks(count):
            file.write(chunk.tobytes())


def straight(path: Path) -> float:
    """Return the seconds that the store's own library takes, a chunk at a time."""
    began = time.monotonic()
    if path.suffix == ".parquet":
        for _ in pq.ParquetFile(path).iter_batches(CHUNK):
            pass
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path).open("x.npy") as file:
            while file.read(2**23):
                pass
    else:
        array = zarr.open(path) if path.is_dir() else h5py.File(path)["x"]
        for at in range(0, array.shape[0], array.chunks[0]):
            array[at : at + array.chunks[0]]
    return time.monotonic() - began


def shuffled(path: Path) -> tuple[float, float, int, float]:
    """Return the seconds to start, the seconds for an epoch, its lanes and its memory."""
    began = time.monotonic()
    words = [f"data.path={path}", f"train.batch_size={BATCH}"]
    times: list[float] = []
    lanes: list[int] = []

    def epoch() -> None:
        data = Data.open(recipe.load("simclr.yaml", words), scoring=False)
        plan, reader = data.plan(), Reader(data.train, pixels=data.recipe.views.pixels)
        lanes.append(plan.lanes)
        times.append(time.monotonic())
        steps = range(plan.steps_per_epoch)
        for _ in reader.ahead((Piece(step, 0, True), plan.batch(step)) for step in steps):
            pass
        times.append(time.monotonic())

    memory = peak_growth_mb(epoch)
    return times[0] - began, times[1] - times[0], lanes[0], memory


STORES: dict[str, Callable[[Path, int], None]] = {
    "gzip.h5": hdf5,
    "gzip-own-chunks.h5": lambda path, count: hdf5(path, count, True),
    "zstd.zarr": zarr_array,
    "snappy.parquet": parquet,
    "deflated.npz": npz,
}


def main() -> None:
    count = round(float([*sys.argv, 2][1]) * 1e9 / (2 * CHUNK * np.prod(SHAPE)))
    heading("store", "straight", "shuffled", "rate kept", "chunks a batch", "start", "memory")
    for name, write in STORES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), count)
            plain_s, (start_s, epoch_s, lanes, memory) = (
                apart(straight, path),
                apart(shuffled, path),
            )
        rates = (f"{count * CHUNK / seconds:,.0f}/s" for seconds in (plain_s, epoch_s))
        kept = f"{plain_s / epoch_s:.0%}"
        row(name, *rates, kept, str(lanes), f"{start_s:.0f} s", f"{memory:,.0f} MB")


if __name__ == "__main__":
    main()
