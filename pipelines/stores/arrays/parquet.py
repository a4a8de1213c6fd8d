"""Parquet files, as Hugging Face's datasets writes them: a column of files, or one of arrays."""

import json
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Split, is_image
from pipelines.formats.listing import IMAGE_NAMES, LABEL_NAMES, Listing, in_words, not_found
from pipelines.stores import storage
from pipelines.stores.arrays.part import Labels, Part, labels_of_texts, labels_of_values, text_of

ROWS_AT_A_TIME = 64


def parts(path: Path, split: Split, listing: Listing) -> Iterator[Part]:
    parquet = extras.need("pyarrow.parquet", "Parquet")
    with parquet.ParquetFile(path) as file:
        layout = file.metadata
        if not layout.num_rows:
            return
        column, is_array = _images(path, file, listing)
        labels = _labels(path, file, column, listing) if listing.wants_labels else None
    groups = [layout.row_group(number) for number in range(layout.num_row_groups)]
    starts = [0, *accumulate(group.num_rows for group in groups)]
    root = listing.choices.root or path.parent

    def read(start: int, end: int) -> list[Content]:
        group = int(np.searchsorted(starts, start, "right")) - 1
        with parquet.ParquetFile(path, metadata=layout, buffer_size=2**20, pre_buffer=False) as own:
            wanted = range(group, layout.num_row_groups)
            batches = own.iter_batches(ROWS_AT_A_TIME, wanted, [column], use_threads=False)
            cells = (cell for batch in batches for cell in batch.column(0))
            first = start - starts[group]
            return [_content(cell, root) for cell in islice(cells, first, first + end - start)]

    first_rows = [row for row in read(0, min(8, layout.num_rows)) if not isinstance(row, BadImage)]
    sizes = [len(row) if isinstance(row, bytes) else row.nbytes for row in first_rows]
    yield Part(
        name=str(path),
        rows=layout.num_rows,
        row_bytes=sum(sizes) / max(1, len(sizes)),
        read=read,
        chunk_starts=sorted({*starts} - {layout.num_rows}),
        encoded=not is_array,
        labels=labels,
    )


def _images(path: Path, file: Any, listing: Listing) -> tuple[str, bool]:
    """Return the column, and whether it holds arrays."""
    kinds = {field.name: _storage(field.type) for field in file.schema_arrow}
    if (given := listing.choices.images) and given not in kinds:
        raise not_found("images", given, path, kinds)
    files = [name for name, kind in kinds.items() if "binary" in str(kind) and not _is_list(kind)]
    arrays = [name for name, kind in kinds.items() if _is_list(kind) and name not in LABEL_NAMES]
    texts = [name for name, kind in kinds.items() if str(kind).endswith("string")]
    first = next(file.iter_batches(1, columns=texts)).to_pylist()[0] if texts and not files else {}
    possible = files + [name for name in first if is_image(first[name] or "")] + arrays
    if not (given or possible):
        raise InputError(f"{path} has no column of images. It has {in_words(kinds)}.")
    column = given or min(possible, key=lambda name: name.lower() not in IMAGE_NAMES)
    if not given:
        listing.remarks.chose("images", column, possible)
    return column, _is_list(kinds[column])


def _labels(path: Path, file: Any, images: str, listing: Listing) -> Labels | None:
    schema = file.schema_arrow
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    named = {name: each["names"] for name, each in features.items() if "names" in each}
    others = [
        field.name for field in schema if field.name != images and "binary" not in str(field.type)
    ]
    usual = [name for word in LABEL_NAMES for name in others if name.lower() == word]
    usual = [name for name in usual if name != "y" or "x" not in others]
    columns = list(listing.choices.labels) or [*usual, *named][:1]
    # Hive's layout has a column's value in the name of a folder.
    in_path = dict(part.split("=", 1) for part in path.parts[:-1] if "=" in part)
    wanted = columns[:1] or LABEL_NAMES
    if value := next((in_path[n] for n in wanted if n in in_path.keys() - {*schema.names}), None):
        return labels_of_texts([unquote(value)] * file.metadata.num_rows)
    if missing := [name for name in columns if name not in schema.names]:
        raise not_found("labels", missing[0], path, schema.names)
    if not columns:
        if others:
            choices = in_words(others)
            listing.remarks.note(
                f"No column was taken for labels. data.labels can choose {choices}."
            )
        return None
    if not listing.choices.labels:
        listing.remarks.chose("labels", columns[0], others)
    table, about = file.read(columns), features.get(columns[0], {})
    cells = [table[name].to_pylist() for name in columns]
    if cells[1:]:
        rows = [None if None in row else list(row) for row in zip(*cells, strict=True)]
        return labels_of_values(rows, listing.remarks)
    inner = about[0] if isinstance(about, list) else about.get("feature", {})
    if tags := inner.get("names"):
        named_tags = (None if own is None else [tags[n] for n in own] for own in cells[0])
        return labels_of_texts([*map(text_of, named_tags)])
    return labels_of_values(cells[0], listing.remarks, named.get(columns[0], ()))


def _content(cell: Any, root: Path) -> Content:
    if not cell.is_valid:
        return BadImage("its cell is empty")
    if hasattr(cell.type, "permutation"):  # Arrow's own type for tensors
        return np.array(cell.to_numpy())
    cell = cell.value if hasattr(cell.type, "storage_type") else cell
    if _is_list(cell.type):
        return _array(cell.values)
    value = cell.as_py()
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    try:
        return (
            storage.read_file(str(root / value), root.is_dir) if isinstance(value, str) else value
        )
    except BadImage as bad:
        return BadImage(f"{value}: {bad}")


def _array(values: Any) -> Content:
    shape = [len(values)]
    while _is_list(values.type):
        lengths = np.unique(values.value_lengths())
        if len(lengths) != 1:
            return BadImage("its lists differ in length")
        shape.append(int(lengths[0]))
        values = values.flatten()
    return np.array(values.to_numpy(zero_copy_only=False)).reshape(shape)


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")
