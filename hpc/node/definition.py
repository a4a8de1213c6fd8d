"""Reading containers/simclr.def, which describes the image for every runtime."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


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
