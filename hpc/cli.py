"""The entry point: `python -m hpc COMMAND`."""

import argparse
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from hpc import __version__, catalog
from hpc.errors import BAD_INPUT, DONE, FAILED, InputError, Problem, error_text, suggest
from hpc.process import logs, stopping
from hpc.process.polling import wait_until
from hpc.storage import cache

RANK_ZERO_FIRST_S = 5


def main(argv: Sequence[str] | None = None) -> int:
    _put_working_folder_last()
    # The locale may be unable to encode a file's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logs.to_stderr()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except Problem as problem:
        if not _told_by_rank_zero():
            logs.say(error_text(problem))
        return problem.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return FAILED
    except OSError as error:
        if error.errno is None:
            raise
        logs.say(error_text(_in_words(error)))
        return FAILED


def _in_words(error: OSError) -> str:
    text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return text + cache.hint_for(error.filename)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: python -m hpc COMMAND [--help] ...\n")
        for name, (_, summary) in catalog.COMMANDS.items():
            print(f"  {name:8} {summary}")
        return DONE if argv else BAD_INPUT
    name = argv[0]
    if name == "--version":
        print(f"simclr-hpc {__version__}")
        return DONE
    if name not in catalog.COMMANDS:
        raise InputError(f'there is no command "{name}".{suggest(name, catalog.COMMANDS)}')

    if name in catalog.STOPPABLE:
        stopping.listen()  # Do this before the imports, which can take seconds.
        if sys.stderr is sys.__stderr__:
            # Python exits with status 120 if its buffer holds text that a full disk won't take.
            raw = io.FileIO(2, "w", closefd=False)
            sys.stderr = io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)
            logs.to_stderr()
    try:
        return _run(catalog.COMMANDS[name], argv)
    except ModuleNotFoundError as error:
        raise Problem(
            f"hpc {name} needs the package {error.name}, which {sys.executable} does not have.\n"
            "Install simclr-hpc with its dependencies there, or work in an image: see `hpc shell`."
        ) from error


def _run(entry: tuple[str, str], argv: list[str]) -> int:
    module, summary = entry
    # Importing torch creates a million lasting objects. Freezing them saves the garbage collector
    # from scanning them again and again.
    gc.disable()
    command = catalog.load(module)
    gc.freeze()
    gc.enable()
    parser = argparse.ArgumentParser(prog=f"hpc {argv[0]}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    return int(command.main(parser.parse_intermixed_args(argv[1:], argparse.Namespace(argv=argv))))


def _told_by_rank_zero() -> bool:
    """Return whether rank 0 has already printed the error, so that this rank need not.

    Every task of a job meets the same mistake. Once rank 0 has exited, the launcher signals the
    rest.
    """
    supervised = any(name.startswith("SIMCLR_HPC_TASK_") for name in os.environ)
    if supervised or os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        return False
    return wait_until(stopping.received, RANK_ZERO_FIRST_S)


def _put_working_folder_last() -> None:
    """`python -m` puts it first on sys.path, where a user's files could hide our imports."""
    here = Path.cwd()
    if sys.path and Path(sys.path[0]) in (here, Path()):
        del sys.path[0]
    sys.path.append(str(here))
