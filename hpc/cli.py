"""The front door: `python -m hpc COMMAND`."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from hpc import __version__, catalog, logs, stopping
from hpc.errors import BAD_INPUT, DONE, FAILED, InputError, Problem, error_text, suggest


def main(argv: Sequence[str] | None = None) -> int:
    _put_working_folder_last()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    logs.to_stderr()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except Problem as problem:
        print(error_text(problem), file=sys.stderr)
        return problem.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return FAILED
    except OSError as error:
        if error.filename is None:
            raise
        print(error_text(f"{error.filename}: {error.strerror}."), file=sys.stderr)
        return FAILED


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: python -m hpc COMMAND [--help] ...\n")
        for name, (_, summary) in catalog.COMMANDS.items():
            print(f"  {name:8} {summary}")
        return DONE if argv else BAD_INPUT
    name, *arguments = argv
    if name == "--version":
        print(f"simclr-hpc {__version__}")
        return DONE
    if name not in catalog.COMMANDS:
        raise InputError(f'there is no command "{name}".{suggest(name, catalog.COMMANDS)}')

    module, summary = catalog.COMMANDS[name]
    if name in catalog.STOPPABLE:
        stopping.listen()  # Before the imports, which take seconds on a shared file system.
    try:
        command = catalog.load(module)
    except ModuleNotFoundError as error:
        raise Problem(
            f"hpc {name} needs the package {error.name}, which {sys.executable} does not have.\n"
            "Install simclr-hpc with its dependencies there."
        ) from error
    parser = argparse.ArgumentParser(prog=f"hpc {name}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    return int(command.main(parser.parse_intermixed_args(arguments)))


def _put_working_folder_last() -> None:
    """`python -m` puts it first, where a user's files would hide the libraries that we import."""
    here = Path.cwd()
    if sys.path and Path(sys.path[0]) in (here, Path()):
        del sys.path[0]
    sys.path.append(str(here))
