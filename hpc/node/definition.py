"""Reading containers/simclr.def, which describes the image for every runtime."""

import re
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpc import catalog

_CHOSEN_BY_CUDA = ("torch", "torchvision", "nvidia-dali-cuda120")
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def packages() -> list[str]:
    """Return the names of the project's dependencies and of every extra's packages.

    torch, torchvision and DALI are left out, because the definition chooses their builds.
    """
    project = tomllib.loads(catalog.shipped("pyproject.toml").read_text())["project"]

    def names(requirements: list[str]) -> Iterator[str]:
        for requirement in requirements:
            name, *rest = re.findall(r"[\w.-]+", requirement)
            if name != project["name"]:
                yield name
            else:
                for extra in rest:
                    yield from names(project["optional-dependencies"][extra])

    found = names([*project["dependencies"], *project["optional-dependencies"]["all"]])
    return sorted({*found} - {*_CHOSEN_BY_CUDA})


def with_packages(text: str) -> str:
    """Return a definition that builds by itself, with the packages written into it."""
    return text.replace("{{ PACKAGES }}", " ".join(packages()))


@dataclass(frozen=True)
class Definition:
    file: Path
    arguments: Mapping[str, str]

    @property
    def base(self) -> str:
        """The address or the file of the image to start from."""
        kind, source = self.arguments["BOOTSTRAP"], self.arguments["BASE"]
        return source if kind == "localimage" else f"{kind}://{source}"

    @property
    def script(self) -> str:
        """The shell script that installs the contents."""
        values = dict(re.findall(r"(\w+)=(.*)", self._section("arguments"))) | dict(self.arguments)
        return re.sub(r"{{ (\w+) }}", lambda name: values[name[1]], self._section("post"))

    @property
    def environment(self) -> dict[str, str]:
        exports = self._section("environment").replace("$PATH", _DEFAULT_PATH)
        return dict(re.findall(r"export (\w+)=(.*)", exports))

    def _section(self, name: str) -> str:
        lines = self.file.read_text().partition(f"\n%{name}\n")[2].partition("\n%")[0]
        return textwrap.dedent(lines)
