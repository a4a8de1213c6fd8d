"""The columns of a Parquet or Arrow file. The images are a column of files, or one of arrays."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from hpc.errors import InputError
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout
from pipelines.formats.conventions import axes, splits
from pipelines.formats.listing import Listing, Remarks, in_words, not_found, the_images
from pipelines.formats.names import IMAGE_NAMES, LABEL_NAMES, is_image, usual_labels
from pipelines.stores import storage
from pipelines.stores.arrays.part import Part
from pipelines.stores.labels import Labels, labels_of_texts, labels_of_values, text_of


class Table(NamedTuple):
    schema: Any
    rows: int
    batches: Callable[[list[str]], Iterator[Any]]
    """It takes the names of some columns, and yields all their rows."""


def layout_of(path: Path, table: Table, listing: Listing) -> Layout:
    choices = listing.choices
    if (choices.axes or "yx").lstrip("n") not in axes.PLAIN:
        raise InputError(f"each row of {path} is one image, so data.axes must be cyx or yxc.")
    if not table.rows:
        return Layout(format="")
    images = choices.bands or (choices.images or _image_column(path, table, listing),)
    labels = _label_columns(path, table.schema, images[0], listing) if listing.wants_labels else []
    return Layout(
        format="",
        images=images[0],
        bands=choices.bands,
        labels=tuple(labels),
        split=splits.column_among(table.schema.names, listing),
        axes=choices.axes,
        channel_axis=choices.channel_axis,
    )


def parts_of(
    path: Path, table: Table, layout: Layout, remarks: Remarks,
    cells: Callable[[int, int], Iterator[Any]], chunk_starts: Iterable[int],
) -> Iterator[Part]:  # fmt: skip
    """`cells` yields the images' column from a start to an end."""
    column, root = layout.images, layout.root or path.parent
    if column is None or not table.rows:
        return
    if column not in table.schema.names:
        raise not_found("images", column, path, table.schema.names)
    labels = _labels(path, table, layout, remarks) if layout.labels else None

    def read(start: int, end: int) -> list[Content]:
        return [_content(cell, root) for cell in cells(start, end)]

    first_rows = [row for row in read(0, min(8, table.rows)) if not isinstance(row, BadImage)]
    sizes = [len(row) if isinstance(row, bytes) else row.nbytes for row in first_rows]
    yield Part(
        name=str(path),
        rows=table.rows,
        row_bytes=sum(sizes) / max(1, len(sizes)),
        read=read,
        chunk_starts=sorted({*chunk_starts} - {table.rows}),
        encoded=not _is_list(_storage(table.schema.field(column).type)),
        labels=labels,
    )


def _image_column(path: Path, table: Table, listing: Listing) -> str:
    kinds = {field.name: _storage(field.type) for field in table.schema}
    kinds = {name: kind for name, kind in kinds.items() if name not in listing.choices.masks}
    files = [name for name, kind in kinds.items() if "binary" in str(kind) and not _is_list(kind)]
    arrays = [name for name, kind in kinds.items() if _is_list(kind) and name not in LABEL_NAMES]
    texts = [name for name, kind in kinds.items() if str(kind).endswith("string")]
    rows = (row for batch in table.batches(texts) for row in batch.slice(0, 1).to_pylist())
    first = next(rows) if texts and not files else {}
    possible = files + [name for name in first if is_image(first[name] or "")] + arrays
    if not possible:
        raise InputError(f"{path} has no column of images. It has {in_words(kinds)}.")
    # Beside a column of files, a column of lists holds boxes or embeddings.
    usual = [name for name in possible if name.lower() in IMAGE_NAMES] or files
    return the_images(possible, usual.__contains__, path)


def _label_columns(path: Path, schema: Any, images: str, listing: Listing) -> list[str]:
    if listing.choices.labels:
        return list(listing.choices.labels)
    others = [
        field.name for field in schema if field.name != images and "binary" not in str(field.type)
    ]
    declared = [name for name, feature in _features(schema).items() if "names" in feature]
    in_path = [name for name in LABEL_NAMES if name in _partitions(path, schema)]
    declared = [name for name in declared if name != splits.column_among(schema.names, listing)]
    columns = usual_labels(others) or declared or in_path
    columns = columns if len(columns) == 1 else []
    listing.remarks.chose_labels(columns, others)
    return columns


def _labels(path: Path, table: Table, layout: Layout, remarks: Remarks) -> Labels:
    schema, columns = table.schema, list(layout.labels)
    if value := _partitions(path, schema).get(columns[0]):
        return labels_of_texts([unquote(value)] * table.rows)
    if missing := [name for name in columns if name not in schema.names]:
        raise not_found("labels", missing[0], path, schema.names)
    about = _features(schema).get(columns[0], {})
    cells = [
        [x for own in table.batches([name]) for x in own[name].to_pylist()] for name in columns
    ]
    if cells[1:]:
        rows = [None if None in row else list(row) for row in zip(*cells, strict=True)]
        return labels_of_values(rows, remarks)
    inner = about[0] if isinstance(about, list) else about.get("feature", {})
    if tags := inner.get("names"):
        named_tags = (None if own is None else [tags[n] for n in own] for own in cells[0])
        return labels_of_texts([*map(text_of, named_tags)])
    names = about["names"] if "names" in about else ()  # noqa: SIM401 (it may be a list)
    return labels_of_values(cells[0], remarks, names)


def _features(schema: Any) -> Any:
    """Return what Hugging Face's datasets has declared about each column."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return about.get("info", {}).get("features", {})


def _partitions(path: Path, schema: Any) -> dict[str, str]:
    """Hive's layout has a column's value in the name of a folder, such as label=cat."""
    pairs = (part.split("=", 1) for part in path.parts[:-1] if "=" in part)
    return {name: value for name, value in pairs if name not in schema.names}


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
