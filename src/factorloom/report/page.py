"""One self-contained HTML page of text, figures and searchable tables."""

import base64
import io
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from factorloom import __version__
from factorloom.io.output import replacing
from factorloom.report.style import SETTINGS, shorten

# Together, and with base64's extra third on the images, these keep a page under 10 MB.
IMAGE_BYTES = 4_500_000
TABLE_BYTES = 2_500_000

WIDTH = 9.6  # inches: a figure of this width fills the page
_DOTS_AN_INCH = 150
_CSS_PIXELS_AN_INCH = 100
_ROWS_SHOWN = 100
_MOST_ROWS, _MOST_COLUMNS, _MOST_ITEMS = 40_000, 40, 60
_LONGEST_CELL, _LONGEST_TEXT = 120, 2_000


@dataclass
class _Picture:
    caption: str
    width: int
    content: bytes
    format: str = "png"
    kind: str = "picture"

    @property
    def source(self) -> str:
        return f"data:image/{self.format};base64,{base64.b64encode(self.content).decode()}"

    def shrink(self) -> None:
        """Give up exact colours first, and then resolution."""
        with Image.open(io.BytesIO(self.content)) as image:
            smaller = image.reduce(2) if self.format == "jpeg" else image
            self.content, self.format = _encode(smaller, "jpeg", quality=85), "jpeg"


@dataclass
class _Table:
    caption: str
    columns: list[str]
    numeric: list[bool]
    rows: list[tuple[str, ...]]
    full_shape: tuple[int, int]
    searchable: bool
    file: str | None
    kind: str = "table"

    def size(self) -> int:
        # A bound: the first rows stand twice, and an escaped character takes up to six bytes.
        text = json.dumps(self.rows) + 3 * json.dumps(self.rows[:_ROWS_SHOWN])
        return len(text) + 5 * sum(map(text.count, "<>&'"))


@dataclass
class Section:
    """A heading and what stands under it, in the order added. All text is escaped."""

    title: str
    blocks: list[Any] = field(default_factory=list)

    def text(self, text: str) -> None:
        self.blocks.append({"kind": "text", "text": shorten(text, _LONGEST_TEXT)})

    def warning(self, text: str) -> None:
        self.blocks.append({"kind": "warning", "text": shorten(text, _LONGEST_TEXT)})

    def bullets(self, sentences: Iterable[str]) -> None:
        lines = [shorten(sentence, _LONGEST_TEXT) for sentence in sentences]
        if len(lines) > _MOST_ITEMS:
            lines[_MOST_ITEMS:] = [f"… and {len(lines) - _MOST_ITEMS:,} more."]
        if lines:
            self.blocks.append({"kind": "bullets", "lines": lines})

    def facts(self, facts: Mapping[str, object]) -> None:
        """A row of headline figures, each over its name."""
        pairs = [(_cell(name), _cell(value)) for name, value in islice(facts.items(), _MOST_ITEMS)]
        self.blocks.append({"kind": "facts", "pairs": pairs})

    def figure(
        self,
        draw: Callable[[Figure], object],
        caption: str,
        size: tuple[float, float] = (WIDTH, 3.6),
    ) -> None:
        """Call `draw` on a new figure of this size in inches. If it fails, say so and go on."""
        caption = shorten(caption, _LONGEST_TEXT)
        try:
            content = _render(draw, size)
        except Exception as error:
            message = f"A figure could not be drawn ({type(error).__name__}: {error})."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self.warning(f"{message} It would have shown: {caption}")
        else:
            self.blocks.append(_Picture(caption, round(size[0] * _CSS_PIXELS_AN_INCH), content))

    def table(
        self,
        table: pd.DataFrame,
        caption: str = "",
        *,
        index: bool = True,
        searchable: bool = False,
        file: str | None = None,
    ) -> None:
        """Show a table, cut to its first rows if need be. `file` names where the whole of it is."""
        shown = table.iloc[:_MOST_ROWS, :_MOST_COLUMNS]
        if index:
            names = [name or "" for name in shown.index.names]
            shown = shown.reset_index(names=names, allow_duplicates=True)
        self.blocks.append(
            _Table(
                shorten(caption, _LONGEST_TEXT),
                [shorten(name, _LONGEST_CELL) for name in shown.columns],
                [dtype.kind in "iuf" for dtype in shown.dtypes],
                list(zip(*(_cells(column) for _, column in shown.items()), strict=True)),
                (len(table), table.shape[1] + index * table.index.nlevels),
                searchable or len(shown) > _ROWS_SHOWN,
                file,
            )
        )


@dataclass
class Page:
    """A report that opens offline and stays under 10 MB, however much is put in it."""

    title: str
    subtitle: str = ""
    sections: list[Section] = field(default_factory=list)

    def section(self, title: str) -> Section:
        self.sections.append(Section(shorten(title, _LONGEST_CELL)))
        return self.sections[-1]

    def write(self, path: str | PathLike[str]) -> None:
        blocks = [block for section in self.sections for block in section.blocks]
        pictures = [block for block in blocks if isinstance(block, _Picture)]
        while sum(len(picture.content) for picture in pictures) > IMAGE_BYTES:
            max(pictures, key=lambda picture: len(picture.content)).shrink()
        tables = [block for block in blocks if isinstance(block, _Table)]
        sizes = [table.size() for table in tables]
        while sum(sizes) > TABLE_BYTES:
            largest = sizes.index(max(sizes))
            del tables[largest].rows[len(tables[largest].rows) * 3 // 4 :]
            sizes[largest] = tables[largest].size()
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("factorloom.report"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        html = templates.get_template("page.html").render(
            page=self, version=__version__, rows_shown=_ROWS_SHOWN
        )
        with replacing(path) as partial:
            partial.write_text(html, encoding="utf-8", errors="replace")


def _render(draw: Callable[[Figure], object], size: tuple[float, float]) -> bytes:
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        # The tables show such labels in full, in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, dpi=_DOTS_AN_INCH, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        draw(figure)
        pixels, shape = canvas.print_to_buffer()
    return _encode(Image.frombytes("RGBA", shape, pixels).convert("RGB"), "png", compress_level=3)


def _encode(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def _cells(column: pd.Series) -> list[str]:
    """A column's numbers share their decimals, enough for three digits of a typical one."""
    if column.dtype.kind != "f":
        return [_cell(value) for value in column.tolist()]
    values = column.to_numpy(float, na_value=math.nan)
    typical = pd.Series(abs(values)).loc[lambda size: size.between(1e-4, 1e9)].median()
    decimals = 1 if math.isnan(typical) else max(1, 2 - math.floor(math.log10(typical)))
    least = 10.0**-decimals
    return [
        f"{value:,.{decimals}f}" if least <= abs(value) < 1e9 else _cell(value)
        for value in values.tolist()
    ]


def _cell(value: object) -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:,.1f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    return shorten(value, _LONGEST_CELL)
