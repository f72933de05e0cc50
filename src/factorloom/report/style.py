"""The look of every plot: colours that suit colour-blind readers, and labels that stay text."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#C8CCD2"
INK = "#22272E"
QUIET = "#57606A"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"

SETTINGS: dict[Any, Any] = {
    "axes.edgecolor": "#8C939D",
    "axes.labelcolor": INK,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "image.cmap": SEQUENTIAL,
    "legend.frameon": False,
    "text.color": INK,
    "xtick.color": QUIET,
    "ytick.color": QUIET,
}


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def marker(position: int) -> str:
    """With `colour`, tells 56 groups apart."""
    return MARKERS[position % len(MARKERS)]


def shorten(value: object, most: int) -> str:
    text = str(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def label(value: object, most: int = 28) -> str:
    """A user's label as Matplotlib must get it to draw it as it is, on one short line."""
    text = "".join(c if c.isprintable() else " " for c in shorten(value, most))
    # Dollars would start mathtext, and a legend leaves out what starts with an underscore.
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def axes_or_new(ax: Axes | None) -> Axes:
    """The caller's axes, or new ones in a pyplot figure. Reports always pass their own."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def count(number: int, one: str, several: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"
