"""tracking.json: the id by which trackers know a run, and which of them lack a part of it."""

import secrets
import shlex
import threading
from collections.abc import Mapping

from hpc.storage import files
from hpc.storage.runfolder import FORMAT_VERSION, RunFolder

_writing = threading.RLock()


def run_id(folder: RunFolder) -> str:
    with _writing:
        if (stored := files.read_json(folder.tracking)) is None:
            stored = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
            files.write_json(folder.tracking, stored)
    return str(stored["id"])


def note_behind(folder: RunFolder, causes: Mapping[str, str]) -> None:
    with _writing:
        record = {"format_version": FORMAT_VERSION, "id": run_id(folder), "behind": causes}
        files.write_json(folder.tracking, record)


def behind(folder: RunFolder) -> dict[str, str]:
    """Return each tracker that lacked a part of the run when it last stopped, with the cause."""
    return dict((files.read_json(folder.tracking) or {}).get("behind", {}))


def in_words(folder: RunFolder, causes: Mapping[str, str]) -> str:
    """Say what is wrong and what to do. With no causes, this is empty."""
    lines = [f"{name} may lack a part of the run: {cause}." for name, cause in causes.items()]
    advice = f"Send it with: python -m hpc track {shlex.quote(str(folder.path))}"
    return "\n".join([*lines, advice]) if lines else ""
