"""Parquet files, which are read a group of rows at a time."""

from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.stores.arrays import tables
from pipelines.stores.arrays.part import Part

ROWS_AT_A_TIME = 64


def choose(path: Path, split: Split, listing: Listing, among: object) -> Layout:
    with extras.need("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
        return tables.layout_of(path, _table(file), listing)


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    parquet = extras.need("pyarrow.parquet", "Parquet")

    def cells(start: int, end: int) -> Iterator[Any]:
        group = int(np.searchsorted(starts, start, "right")) - 1
        with parquet.ParquetFile(path, metadata=footer, buffer_size=2**20, pre_buffer=False) as own:
            wanted = range(group, footer.num_row_groups)
            batches = own.iter_batches(ROWS_AT_A_TIME, wanted, [layout.images], use_threads=False)
            every = (cell for batch in batches for cell in batch.column(0))
            yield from islice(every, start - starts[group], end - starts[group])

    with parquet.ParquetFile(path) as file:
        footer = file.metadata
        groups = map(footer.row_group, range(footer.num_row_groups))
        starts = [0, *accumulate(group.num_rows for group in groups)]
        yield from tables.parts_of(path, _table(file), layout, remarks, cells, starts)


def _table(file: Any) -> tables.Table:
    return tables.Table(
        file.schema_arrow, file.metadata.num_rows, lambda names: file.iter_batches(columns=names)
    )
