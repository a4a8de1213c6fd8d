"""Filling a template, which gives an HTML page that loads nothing from anywhere else."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

from hpc.storage import files

_MARK = b"\nbody { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; "
"""Every release's pages begin their style with this."""


def write(out: Path, template: str, **content: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("train.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format, "jpeg": _jpeg, "svg": _svg}
    page = environment.get_template(template).render(content)
    files.write_text(out, page.encode(errors="replace").decode())  # A name may not be UTF-8.


def is_ours(file: Path) -> bool:
    with file.open("rb") as page:
        return _MARK in page.read(2000)


def _jpeg(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _svg(text: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(text.encode(errors='replace')).decode()}"
