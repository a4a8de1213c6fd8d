"""`hpc doctor`: a short job that tries what a run would need, and one table of what it found."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rich.console import Console
from rich.table import Table

from hpc.commands import submit
from hpc.errors import BAD_INPUT, DONE, FAILED, InputError, Problem
from hpc.scheduler import site_profile
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import lifecycle
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from hpc.tasks import launch

FINDINGS_FILE = "doctor.json"
TIME_LIMIT_S = 1800


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "FAILED", "set"]
    detail: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="RECIPE [key=value ...]", nargs="*", help="as for submit (simclr.yaml)"
    )
    parser.add_argument("--tune", action="store_true", help="also time other network settings")
    draft = "only draft a site profile of this name, from what Slurm says"
    parser.add_argument("--write-site", metavar="NAME", help=draft)


def main(args: argparse.Namespace) -> int:
    if args.write_site:
        return _write_site(args.write_site)
    words = recipe.named_or_default(args.words)
    settings = recipe.load(words[0], words[1:])
    path = lifecycle.unused_folder("doctor", reserve=False)
    folder = RunFolder(path)
    findings = list(_examine(_job(settings, folder, tune=args.tune), folder))
    _show(findings)
    record = files.read_json(path / FINDINGS_FILE) or {}
    if "best" in record:
        lines = "".join(f'\n    {name}: "{value}"' for name, value in record["best"].items())
        print(f"\n# For the site profile:\nnccl:\n  env:{lines or ' {}  # the defaults won'}")
    if findings[0].result == "FAILED":  # on the login node, before any work
        return BAD_INPUT
    return FAILED if any(finding.result == "FAILED" for finding in findings) else DONE


def _write_site(name: str) -> int:
    file = recipe.own_sites() / f"{lifecycle.folder_name(name.removesuffix('.yaml'))}.yaml"
    if file.exists():
        raise InputError(f"{file} exists. Choose another name.")
    text = site_profile.draft()
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(file, text)
    print(f"{text}\nWrote {file}. To try it: python -m hpc doctor cluster.site={file.stem}")
    return DONE


def _job(settings: Recipe, folder: RunFolder, *, tune: bool) -> Recipe:
    cluster = settings.cluster
    if (cluster.time_s or sys.maxsize) > TIME_LIMIT_S:  # A short job starts sooner.
        cluster = replace(cluster, time=str(TIME_LIMIT_S // 60), warn_s=None)
    job = launch.side_job(settings, "checkup", str(folder.path), *["--tune"] * tune)
    return replace(job, cluster=cluster, run=replace(job.run, name="doctor", dir=folder.path))


def _examine(job: Recipe, folder: RunFolder) -> Iterator[Finding]:
    try:
        job.check_inputs(1)
        # The job's failure goes in the table, and is not said twice.
        with contextlib.redirect_stderr(io.StringIO()):
            exit_status = submit.submit([job], [""], wait=True)
    except Problem as problem:
        detail, fix = _cause_and_fix(problem)
        yield Finding("login node", "FAILED", detail, fix or "Correct the recipe.")
        return
    yield Finding("login node", "ok", "recipe, data, image, run folder and resources")
    record = files.read_json(folder.path / FINDINGS_FILE) or {}
    yield from (Finding(**finding) for finding in record.get("findings", []))
    if exit_status != DONE:
        detail, fix = _cause_and_fix(folder.status().reason)
        yield Finding("job", "FAILED", detail, fix or f"Read the logs in {folder.logs}.")


def _cause_and_fix(message: object) -> tuple[str, str]:
    cause, *fix = re.split(r"\n|(?<=\.) (?=To fix it, |Ask the admins )", str(message), maxsplit=1)
    return cause, "".join(fix)


def _show(findings: Sequence[Finding]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in ("check", "result", "found", "fix or reason"):
        table.add_column(name, overflow="fold")
    styles = {"warning": "yellow", "FAILED": "red"}
    for finding in findings:
        table.add_row(*vars(finding).values(), style=styles.get(finding.result))
    print()
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 400).print(table)
