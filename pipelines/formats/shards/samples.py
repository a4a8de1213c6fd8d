"""Grouping the members of one tar file into samples, each with an image and maybe a label."""

import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pipelines.formats.conventions import bands, splits
from pipelines.formats.listing import Listing, the_images
from pipelines.formats.names import IMAGE_NAMES, is_image, is_litter, kind_of, says
from pipelines.formats.shards.values import Columns, Sample

Found = tuple[tarfile.TarInfo, str | None, str]
"""An image, its label and its split."""


def samples_in(tar: tarfile.TarFile, listing: Listing) -> list[Found]:
    """Return the images in their order. The members of a sample may be in any order."""
    samples = _grouped(list(_files(tar, listing)))
    columns = Columns(tar, samples)
    labels, split = columns.labels(listing), columns.split(listing)
    used = {columns.field_of(name) for name in (*labels, *split)}
    found = []
    for sample in samples:
        fields = _image_fields({x: sample[x] for x in sample if x not in used}, tar, listing)
        for member in (sample[field] for field in fields):
            own = splits.in_column("".join(split), columns.text(sample, split) or "")
            found.append((member, columns.text(sample, labels), own))
        for field in sample.keys() - {*fields, *(used if fields else ())}:
            name = sample[field].name
            why = "that give no label" if fields else "that belong to no image"
            reason = f"{kind_of(name)} members {why}"
            further = "masks or further images of a sample (data.images chooses by ending)"
            listing.remarks.leave_out(further if is_image(name) else reason, name)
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


def _image_fields(sample: Sample, tar: tarfile.TarFile, listing: Listing) -> list[str]:
    """Return the field of a sample's image, or that of each of its bands."""
    choices = listing.choices
    if choices.bands:
        return [field for field in sample if bands.band_of(sample[field].name, choices.bands)]
    if given := (choices.images or "").lower().lstrip("."):
        ending = [field for field in sample if sample[field].name.lower().endswith(given)]
        return [given] if given in sample else ending[:1]
    masks = {each.lower().lstrip(".") for each in choices.masks}
    images = [field for field in sample if is_image(sample[field].name)]
    images = [x for x in images if not masks & {x, x.partition(".")[0]}] if images[1:] else images
    return [the_images(images, _is_usual, tar.name)] if images[1:] else images


def _is_usual(field: str) -> bool:
    """Beside a JPEG, a PNG or an array is a mask or an embedding."""
    return field in ("jpg", "jpeg") or says(field, ("rgb", "color", *IMAGE_NAMES))
