"""The errors that are printed as a message with no traceback, and the exit statuses."""

import difflib
from collections.abc import Iterable

DONE = 0
FAILED = 1
BAD_INPUT = 2
STOPPED = 75
"""Saved and stopped: the same command goes on with the run (EX_TEMPFAIL in sysexits.h)."""


class Problem(Exception):
    """A failure whose message gives the cause and the fix. It is printed with no traceback."""

    exit_status = FAILED


class InputError(Problem):
    """A bad recipe or input, found before any work."""

    exit_status = BAD_INPUT


class MissingPackage(InputError):
    """Something is not installed here. A job's image may still have it."""


class SettingError(InputError):
    """A bad value of one recipe key. The recipe's reader adds where the key was set."""

    def __init__(self, key: str, complaint: str) -> None:
        super().__init__(f"{key} {complaint}")
        self.key = key
        self.complaint = complaint


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean …?" for the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def error_text(message: object) -> str:
    """Lay out a message as every command prints it."""
    return "error: " + str(message).replace("\n", "\n       ")
