"""The parts of an HTML page that loads nothing from anywhere else."""

import base64
import io
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

from PIL import Image

from hpc.storage import files

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin: 2rem 0 .3rem; border-bottom: 1px solid #dde2e8; }
p { color: #556070; margin: .3rem 0 .6rem; }
img { max-width: 100%; }
.row { display: flex; flex-wrap: wrap; gap: .8rem 1.6rem; align-items: start; }
.tiles { display: flex; flex-wrap: wrap; gap: .6rem; }
figure { margin: 0; width: 84px; font-size: 12px; line-height: 1.3; overflow-wrap: anywhere; }
.wrong { color: #b3261e; }
.figure b { display: block; font-size: 1.6rem; }
.near img:first-child { margin-right: .5rem; outline: 2px solid #2563eb; }
.wide { overflow-x: auto; }
.swatch { display: inline-block; width: .8em; height: .8em; border-radius: 2px; }
td { white-space: nowrap; }
td, th { padding: .05rem 1rem .05rem 0; text-align: left; }
pre { background: #f4f6f8; padding: 1rem; overflow-x: auto; }
"""


class Html(str):
    """Text that is not escaped again."""


def write(out: Path, title: str, headline: str, sections: Mapping[str, str]) -> None:
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>",
        headline,
        *(f"<h2>{heading}</h2>\n{body}" for heading, body in sections.items()),
        "</html>",
    ]
    files.write_text(out, "\n".join(lines).encode(errors="replace").decode())


def is_ours(file: Path) -> bool:
    """Every release's pages begin their style with the same rule."""
    with file.open("rb") as page:
        return STYLE.partition("max-width")[0].encode() in page.read(2000)


def cards(figures: Mapping[str, str]) -> str:
    each = (f'<div class="figure"><b>{value}</b>{name}</div>' for name, value in figures.items())
    return f'<div class="row">{"".join(each)}</div>'


def table(rows: Iterable[Iterable[object]], heading: Iterable[str] = ()) -> str:
    def cell(value: object) -> str:
        return f"<td>{value if isinstance(value, Html) else escape(str(value))}</td>"

    top = "".join(f"<th>{escape(name)}</th>" for name in heading)
    body = "".join(
        f"<tr>{row}</tr>" for row in (top, *("".join(map(cell, r)) for r in rows)) if row
    )
    return f'<div class="wide"><table>{body}</table></div>'


def swatch(color: str) -> Html:
    return Html(f'<span class="swatch" style="background: {color}"></span>')


def image(picture: Image.Image, title: str) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=90)
    return _embedded("image/jpeg", content.getvalue(), title)


def svg(text: str) -> str:
    return _embedded("image/svg+xml", text.encode(errors="replace"), "chart")


def _embedded(kind: str, content: bytes, title: str) -> str:
    source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img src="{source}" alt="{escape(title)}" title="{escape(title)}">'
