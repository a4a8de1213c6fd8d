"""Grouping the members of one tar file into samples, each with an image and maybe a label."""

import json
import math
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpc.errors import InputError
from pipelines.formats.listing import Listing, not_found
from pipelines.formats.names import (
    EXTENSIONS,
    IMAGE_NAMES,
    LABEL_NAMES,
    is_image,
    is_litter,
    kind_of,
)

Sample = dict[str, tarfile.TarInfo]
"""A sample's members by their field, which is the end of their name: `jpg`, `seg.png`, `cls`."""

LABEL_FIELDS = ("cls", "class", "label")
LARGEST_LABEL = 2**20
_SAMPLED = 20


def samples_in(tar: tarfile.TarFile, listing: Listing) -> list[tuple[tarfile.TarInfo, str | None]]:
    """Return each image with its label, in the order of the images. Members may be in any order."""
    samples = _grouped(list(_files(tar, listing)))
    labels = _Labels(tar, samples, listing)
    found = []
    for sample in samples:
        field, used = _image_field(sample, listing), labels.field
        if field:
            found.append((sample[field], labels.of(sample)))
        for other, member in sample.items():
            if field and other in (field, used):
                continue
            if is_image(member.name):
                reason = "further images of a sample (data.images chooses by ending)"
            else:
                reason = f"{kind_of(member.name)} members " + (
                    "that give no label" if field else "that belong to no image"
                )
            listing.remarks.leave_out(reason, member.name)
    return sorted(found, key=lambda each: each[0].offset)


def _files(tar: tarfile.TarFile, listing: Listing) -> Iterator[tarfile.TarInfo]:
    earlier: dict[str, tarfile.TarInfo] = {}
    for member in tar:
        if member.islnk() and (same := earlier.get(member.linkname)):  # tar stores it only once.
            member.type, member.offset_data, member.size = same.type, same.offset_data, same.size
        if member.isdir():
            continue
        if not member.isreg() or member.issparse():
            listing.remarks.leave_out("members that are links or the like", member.name)
            continue
        earlier[member.name] = member
        if any(part not in (".", "..") and is_litter(part) for part in member.name.split("/")):
            listing.remarks.leave_out("hidden members", member.name)
        else:
            yield member


def _grouped(members: Sequence[tarfile.TarInfo]) -> list[Sample]:
    """A name may have dots of its own, as cat.7.jpg has. So the word before the extension belongs
    to the field only if other members show that: a.seg.png beside a.jpg, or .left.jpg in most."""
    stems = [_split(member.name)[0] for member in members]
    known = set(stems)
    parts = [_split(stem) for stem in known]
    words, keys = Counter(word for _, word in parts), len({key for key, _ in parts})
    samples: dict[str, list[Sample]] = defaultdict(list)
    for member, stem in zip(members, stems, strict=True):
        key, word = _split(stem)
        is_field = word[:1].isalpha() and (key in known or words[word] > max(1, keys / 2))
        key = key if is_field else stem
        field = member.name[len(key) + 1 :].lower()
        # A name that comes again, as in shards that were joined, begins another sample.
        sample = next((each for each in samples[key] if field not in each), None)
        if sample is None:
            samples[key].append(sample := {})
        sample[field] = member
    return [sample for own in samples.values() for sample in own]


def _split(name: str) -> tuple[str, str]:
    stem, dot, end = name.rpartition(".")
    return (stem, end) if dot and "/" not in end else (name, "")


def _image_field(sample: Sample, listing: Listing) -> str | None:
    if given := (listing.choices.images or "").lower().lstrip("."):
        ending = (field for field in sample if sample[field].name.lower().endswith(given))
        return given if given in sample else next(ending, None)
    return min(
        (field for field in sample if is_image(f".{field}")),
        key=lambda field: (
            field.count("."),
            not _is_main(field),
            EXTENSIONS.index(kind_of(f"a.{field}")),
            field,
        ),
        default=None,
    )


def _is_main(field: str) -> bool:
    return field.partition(".")[0] in ("rgb", "color", *IMAGE_NAMES)


class _Labels:
    """The labels are the text of one field, or values in a field that holds JSON."""

    def __init__(self, tar: tarfile.TarFile, samples: Sequence[Sample], listing: Listing) -> None:
        self._tar = tar
        self._keys: Sequence[str] = ()
        self.field: str | None = None
        fields = dict.fromkeys(field for sample in samples for field in sample)
        given = listing.choices.labels
        if not (listing.wants_labels and samples):
            return
        if len(given) == 1 and (field := given[0].lower().lstrip(".")) in fields.keys() - {"json"}:
            self.field = field
            return
        records = [sample["json"] for sample in samples if "json" in sample][:_SAMPLED]
        values = [self._json(member) for member in records]
        keys = dict.fromkeys(key for value in values if isinstance(value, dict) for key in value)
        plain = [field for field in fields if field.rpartition(".")[2] in LABEL_FIELDS]
        usual = [key for name in LABEL_NAMES for key in keys if key.lower() == name != "y"]
        if given and given != ("json",):
            if missing := [key for key in given if key not in keys]:
                raise not_found("labels", missing[0], tar.name, [*fields, *keys])
            self.field, self._keys = "json", given
        elif plain and not given:
            self.field = min(plain, key=lambda field: (len(field), field))
            listing.remarks.chose("labels", self.field, [*plain, *usual])
        elif usual or (given and not keys):
            self.field, self._keys = "json", usual[:1]
            listing.remarks.chose("labels", "".join(usual[:1]), keys)
        elif keys:
            listing.remarks.note("data.labels can choose a key of the .json members for labels.")

    def of(self, sample: Sample) -> str | None:
        if self.field not in sample:
            return None
        if self.field != "json":
            return self._text(sample[self.field]).strip() or None
        value = self._json(sample["json"])
        if self._keys:
            record: Mapping[str, Any] = value if isinstance(value, dict) else {}
            values = [record.get(key) for key in self._keys]
            value = None if None in values else values if values[1:] else values[0]
        if isinstance(value, float):
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        return value if value is None or isinstance(value, str) else json.dumps(value)

    def _json(self, member: tarfile.TarInfo) -> Any:
        try:
            return json.loads(self._text(member) or "null")
        except (json.JSONDecodeError, RecursionError):
            raise InputError(
                f"{member.name} in {self._tar.name!s} is not JSON.\n"
                "To go without labels, pass data.labels=none."
            ) from None

    def _text(self, member: tarfile.TarInfo) -> str:
        assert self._tar.fileobj
        if member.size > LARGEST_LABEL:
            raise InputError(f"{member.name} in {self._tar.name!s} has over 1 MiB, so is no label.")
        self._tar.fileobj.seek(member.offset_data)
        return self._tar.fileobj.read(member.size).decode("utf-8-sig")
