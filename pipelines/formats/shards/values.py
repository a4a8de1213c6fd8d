"""What a tar file says about its samples, such as their labels and splits.

A column is the end of a member's name, or a key in a member that holds JSON.
"""

import json
import math
import tarfile
from collections.abc import Sequence
from typing import Any

from hpc import catalog
from hpc.errors import InputError
from pipelines.formats.conventions import splits
from pipelines.formats.listing import Listing, not_found
from pipelines.formats.names import LABEL_NAMES, is_image, says, usual_labels

Sample = dict[str, tarfile.TarInfo]
"""A sample's members by their field, which is the end of their name: `jpg`, `seg.png`, `cls`."""

LARGEST_VALUE = 2**20
_PICKLES = ("pth", "pt", "pyd", "pkl", "pickle")
_SAMPLED = 20


class Columns:
    def __init__(self, tar: tarfile.TarFile, samples: Sequence[Sample]) -> None:
        self._tar, self._samples = tar, samples
        self._fields = {field: sample[field] for sample in samples for field in sample}
        self._keys: dict[str, str] = {}
        """The field that has each JSON key."""

    def labels(self, listing: Listing) -> tuple[str, ...]:
        if not (listing.wants_labels and self._samples):
            return ()
        self._find_keys()
        if given := listing.choices.labels:
            names = [self._named("labels", name) for name in given]
            if names == ["json"] and self._keys:
                names = usual_labels(self._keys)[:1]
        else:
            members = [field for field in sorted(self._fields) if self._is_a_label(field)]
            keys = [key for key in self._keys if key != "y"]
            names = ["cls"] if "cls" in members else members or usual_labels(keys)
            names = names if len(names) == 1 else []
            listing.remarks.chose_labels(names, [*members, *self._keys])
        listing.settled.setdefault("labels", tuple(names))
        return tuple(names)

    def split(self, listing: Listing) -> tuple[str, ...]:
        column = self._samples and splits.column_among([*self._fields, *self._keys], listing)
        if not column:
            return ()
        self._find_keys()
        column = self._named("split", column)
        names = (self.text(sample, [column]) or "" for sample in self._samples)
        if not splits.column_is_meant(column, names, listing):
            return ()
        listing.settled["split"] = column
        return (column,)

    def field_of(self, column: str) -> str:
        return column if column in self._fields else self._keys[column]

    def text(self, sample: Sample, columns: Sequence[str]) -> str | None:
        """Several columns give a list, as JSON."""
        values = [self._value(sample, column) for column in columns]
        if not values or None in values:
            return None
        value = values if values[1:] else values[0]
        if isinstance(value, float):
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        return value if value is None or isinstance(value, str) else json.dumps(value)

    def _find_keys(self) -> None:
        for field in (field for field in self._fields if field.rpartition(".")[2] == "json"):
            for sample in [sample for sample in self._samples if field in sample][:_SAMPLED]:
                if isinstance(record := self._content(sample[field]), dict):
                    self._keys = dict.fromkeys(record, field) | self._keys

    def _named(self, key: str, given: str) -> str:
        field = given.lower().lstrip(".")
        starts = [each for each in sorted(self._fields) if each.rpartition(".")[0] == field]
        for name in (field, given, *starts):
            if name in self._fields or name in self._keys:
                return name
        raise not_found(key, given, self._tar.name, [*self._fields, *self._keys])

    def _is_a_label(self, field: str) -> bool:
        """A picture or a large array that is called a label is a mask."""
        member, ending = self._fields[field], field.rpartition(".")[2]
        if not says(field, LABEL_NAMES) or field in self._keys.values() or ending in _PICKLES:
            return False
        if ending != "npy":
            return not is_image(member.name)
        value = self._content(member) if member.size <= LARGEST_VALUE else [[]]
        return not (isinstance(value, list) and value and isinstance(value[0], list))

    def _value(self, sample: Sample, column: str) -> Any:
        field = self.field_of(column)
        content = self._content(sample[field]) if field in sample else None
        if field == column:
            return content
        return content.get(column) if isinstance(content, dict) else None

    def _content(self, member: tarfile.TarInfo) -> Any:
        assert self._tar.fileobj
        title, ending = f"{member.name} in {self._tar.name!s}", member.name.rpartition(".")[2]
        if ending.lower() in _PICKLES:
            raise InputError(
                f"{title} is a pickle, which is never loaded. Save it as .npy or text."
            )
        if member.size > LARGEST_VALUE:
            raise InputError(f"{title} has over 1 MiB, so is no label.")
        self._tar.fileobj.seek(member.offset_data)
        content = self._tar.fileobj.read(member.size)
        if ending.lower() == "npy":
            return catalog.load("pipelines.stores.labels:value_of_array")(content, title)
        text = content.decode("utf-8-sig").strip()
        try:
            return json.loads(text or "null") if ending.lower() == "json" else text or None
        except (json.JSONDecodeError, RecursionError):
            raise InputError(
                f"{title} is not JSON.\nTo go without labels, pass data.labels=none."
            ) from None
