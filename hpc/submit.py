"""`python -m hpc.submit` is `python -m hpc submit`. The work is in `hpc.commands.submit`."""

import sys

from hpc.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["submit", *sys.argv[1:]]))
