"""Reading from shared storage with retries, and telling a bad file from a storage failure."""

import errno
import os
import resource
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import TypeVar

from hpc.errors import Problem
from hpc.storage import patience
from pipelines.decoding.images import BadImage

RETRY_AFTER_S = patience.FIRST_PAUSES_S
MAX_FILE_BYTES = 2**30

_OF_THE_FILE = (
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG,
)  # fmt: skip

_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**32  # Unlimited is -1.
READERS = max(1, min(128, _OPEN_FILES // 8))
"""How many reads may be under way. Each mostly waits, so this is not a number of CPUs."""

KEPT_OPEN = max(1, min(1024, _OPEN_FILES // 8))

_RUN_LENGTH = 16
_T = TypeVar("_T")


def read_file(
    path: str, is_mounted: Callable[[], bool],
    note: Callable[[str, os.stat_result], None] = lambda path, found: None,
) -> bytes:  # fmt: skip
    """`is_mounted` says whether the storage is still there, when the file seems not to be."""

    def attempt() -> bytes:
        try:
            # Without O_NONBLOCK, a pipe with an image's name would block for ever.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                note(path, found := os.fstat(descriptor))
                size = found.st_size
                if size > MAX_FILE_BYTES:
                    raise BadImage(f"it has over {MAX_FILE_BYTES:,} bytes")
                return _read(descriptor, 0, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _OF_THE_FILE and is_mounted():
                missing = error.errno == errno.ENOENT
                reason = "it is missing" if missing else str(error.strerror).lower()
                raise BadImage(reason) from None
            raise

    return retried(attempt, path)


def read_part(path: str, file_size: int, offset: int, size: int) -> bytes:
    """Read from a large file, which is kept open, and which must still be of `file_size`."""

    def attempt() -> bytes:
        try:
            file = _kept_open(path, file_size)
            return _read(file.descriptor, offset, size)
        except OSError:
            _kept_open.cache_clear()  # A stale handle stays stale.
            raise

    return retried(attempt, path)


def in_parallel(work: Callable[[range], list[_T]], count: int, threads: int) -> Iterator[_T]:
    """Call `work` on runs of neighbouring indices up to `count`, and yield the results in order.

    Only a few runs are begun ahead of the caller, so that their results stay small in memory.
    """
    runs = (range(at, min(at + _RUN_LENGTH, count)) for at in range(0, count, _RUN_LENGTH))
    with ThreadPoolExecutor(threads) as pool:
        for task in taken_early((pool.submit(work, run) for run in runs), 2 * threads):
            yield from task.result()


def taken_early(items: Iterator[_T], count: int) -> Iterator[_T]:
    """Yield the items, but take each from `items` `count` turns earlier, to begin its work."""
    taken = deque(islice(items, count))
    for item in items:
        taken.append(item)
        yield taken.popleft()
    yield from taken


def retried(
    attempt: Callable[[], _T], path: str,
    is_lasting: Callable[[OSError], bool] = lambda error: error.errno is None,
) -> _T:  # fmt: skip
    """Libraries raise an OSError with no number for a damaged file, which no retry can mend."""
    return patience.patiently(attempt, path, is_lasting=is_lasting, pauses_s=RETRY_AFTER_S)


def _read(descriptor: int, offset: int, size: int) -> bytes:
    content = b""
    while len(content) < size and (
        piece := os.pread(descriptor, size - len(content), offset + len(content))
    ):
        content += piece
    return content


class _OpenFile:
    """A file that is closed when its last reader is done, even if the cache dropped it earlier."""

    def __init__(self, path: str, size: int) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        if os.fstat(self.descriptor).st_size != size:
            raise Problem(f"{path} has changed since it was indexed. Put the old one back.")


_kept_open = lru_cache(maxsize=KEPT_OPEN)(_OpenFile)
