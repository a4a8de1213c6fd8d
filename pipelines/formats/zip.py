"""A zip file, or a pattern for several. They are read in place, as the folder that they unpack to.

An entry's `offset` is that of the member's header, and its `size` is the compressed one.
"""

import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import folder, signatures, stores
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, base, is_litter

KEYS = folder.KEYS


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not path.is_dir()


def folders(path: Path) -> list[Path]:
    return [base(path)]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    members: list[Entry] = []
    for archive in stores.files_of(path, "zip", split, listing):
        listing(archive)
        if archive != path:
            listing(archive.parent)
        members += _images_in(archive, str(archive.relative_to(base(path))), listing)
    # An archive usually holds the set's own folder, which is no class.
    shared = os.path.commonprefix([each.name for each in members])  # noqa: RUF071 (cut below)
    start = shared.rfind("/") + 1
    names = [each.name[start:] for each in members]
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for each in reversed(members):
        by_name[each.name[start:]].append(each)
    for found in folder.entries_among(names, path, split, listing):
        yield by_name[found.name].pop()._replace(label=found.label)


def _images_in(path: Path, shard: str, listing: Listing) -> Iterator[Entry]:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, so it can't be read as a zip file.")
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"{path} is not a whole zip file: {error}. Copy it again.") from None

    def is_dicom(member: zipfile.ZipInfo) -> bool:
        _check_readable(path, member)
        try:
            with archive.open(member) as file:
                return signatures.kind_of(signatures.start_of(file)) == "dicom"
        except Exception:  # Each decompressor has its own.
            return False

    images = folder.Images(listing, is_dicom)
    with archive:
        for member in sorted(archive.infolist(), key=lambda each: _name(each).split("/")):
            if (name := _name(member)).endswith("/"):
                continue
            if any(map(is_litter, name.split("/"))):
                listing.remarks.leave_out("hidden files and folders", name)
            elif images.include(name, member):
                _check_readable(path, member)
                yield Entry(name, None, shard, member.header_offset, member.compress_size)
            else:
                folder.leave_out(name, listing)


def _name(member: zipfile.ZipInfo) -> str:
    """The zip of Unix writes UTF-8 without saying so, and some for Windows write backslashes."""
    name = member.filename
    if not member.flag_bits & 0x800:
        own = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in own else own
    return name.replace("\\", "/").removeprefix("./")


def _check_readable(path: Path, member: zipfile.ZipInfo) -> None:
    is_encrypted = member.flag_bits & 1
    if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        how = "encrypted" if is_encrypted else "compressed by another method than deflate"
        raise InputError(f"{path} is {how}, and can't be read in place. Unpack it.")
