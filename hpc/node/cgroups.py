"""Reading this process's CPU quota and out-of-memory kills from cgroups, version 1 or 2."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from hpc.storage.files import read_or_empty as _read


def cpu_quota(root: Path = Path("/")) -> float:
    """Return how many CPUs' worth of time this process's group may use."""
    quotas = [math.inf]
    for group in _groups("cpu", root):
        words = (_read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us")).split()
        words += _read(group / "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def oom_kills(root: Path = Path("/")) -> int:
    """Return how many processes of this process's group were killed for want of memory."""
    for group in _groups("memory", root):
        events = _read(group / "memory.events") or _read(group / "memory.oom_control")
        if count := re.search(r"(?m)^oom_kill (\d+)", events):
            return int(count[1])
    return 0


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's group and those above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))
