"""The report of a Spillover: its results in plain sentences, and its plots."""

from os import PathLike

import numpy as np
import pandas as pd
import shapely
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from factorloom.report.cell_maps import draw_tissue
from factorloom.report.page import WIDTH, Page, Section
from factorloom.report.style import COLOURS, GREY, INK, count, label, shorten
from factorloom.tissue.estimator import Spillover
from factorloom.tissue.results import AMBIENT

LARGEST_FLOWS = 3


def write_spillover_report(model: Spillover, path: str | PathLike[str]) -> None:
    """Write one self-contained HTML page about a cleaning.

    Parameters
    ----------
    model : a fitted Spillover.
    path : the file to write.

    Examples
    --------
    >>> import factorloom as fl
    >>> model = fl.Spillover().fit(fl.simulate_tissue(100, 30, 2).molecules)
    >>> fl.write_spillover_report(model, "report.html")
    """
    check_is_fitted(model)
    cells, page = model.cells_, Page("Spill-over", "Which molecules came from other cells.")
    found = page.section("What was found")
    facts = {"cells": len(cells), "genes": len(model.genes_), "molecules": cells["molecules"].sum()}
    facts = {name: int(number) for name, number in facts.items()}
    removed = {"cell types": len(model.types_), "removed": f"{_removed_share(model):.1%}"}
    found.facts(facts | (removed if model.judged_ else {}))
    found.bullets(findings(model))
    for caution in cautions(model):
        found.warning(caution)
    page.section("What was read").bullets(what_was_read(model))
    if len(model.types_) > 1:
        _types(page.section("Cell types"), model)
    if cells["removed"].any():
        _flows(page.section("What spilled where"), model)
        _cells(page.section("Cells before and after"), model)
    page.write(path)


def findings(model: Spillover) -> list[str]:
    cells = model.cells_
    if not cells["removed"].any():
        return ["The counts are those of the cells as they were segmented."]
    lines = [
        f"Of the molecules in cells of {len(model.types_)} types, {_removed_share(model):.1%} are "
        f"more likely foreign than native, and were removed: {cells['removed'].sum():,}. Of those, "
        f"{cells['received'].sum():,} went back to the neighbour that they clearly came from.",
        f"The median cell's foreign share is {cells['foreign_share'].median():.0%}. In "
        f"{count(int((cells['foreign_share'] > 0.5).sum()), 'cell')} it is above half, and the "
        "type of such a cell is doubtful.",
    ]
    flows = model.flows_.drop(columns=AMBIENT).stack()
    for (holder, origin), number in flows[flows > 0].nlargest(LARGEST_FLOWS).items():
        lines.append(
            f"{number:,} molecules of {_named(model, origin)} lay in cells of "
            f"{_named(model, holder)}."
        )
    return lines


def cautions(model: Spillover) -> list[str]:
    return [] if model.judged_ else model.notes_[-1:]


def what_was_read(model: Spillover) -> list[str]:
    cells = model.cells_
    lines = [
        f"Read {count(model.n_read_, 'molecule')} ({', '.join(model.formats_)}), of which "
        f"{cells['molecules'].sum():,} lie in {count(len(cells), 'cell')}: "
        f"{count(len(model.genes_), 'gene')}, and a median of {cells['molecules'].median():,.0f} "
        "molecules a cell."
    ]
    if model.dropped_:
        reasons = "; ".join(f"{number:,} {reason}" for reason, number in model.dropped_.items())
        lines.append(f"Molecules that are not in the counts: {reasons}.")
    return lines + [note for note in model.notes_ if note not in cautions(model)]


def types_table(section: Section, types: pd.DataFrame) -> None:
    table = types.assign(foreign_share=100 * types["foreign_share"])
    names = {"foreign_share": "foreign share (%)", "counts_as": "counts as"}
    caption = "Each type's markers are the genes that set it apart most."
    if types["counts_as"].any():
        caption += " Types too alike for spill-over between them to show count as one."
    else:
        table = table.drop(columns="counts_as")
    section.table(table.rename(columns=names), caption)


def _removed_share(model: Spillover) -> float:
    return model.cells_["removed"].sum() / model.cells_["molecules"].sum()


def _named(model: Spillover, name: str) -> str:
    markers = ", ".join(model.types_.loc[name, "markers"].split(", ")[:3])
    return f"{shorten(name, 40)} ({shorten(markers, 60)})"


def _cut(model: Spillover) -> str:
    shown = len(shown_types(model))
    return f" The {shown} largest types are drawn." * (shown < model.cells_["type"].nunique())


def _types(section: Section, model: Spillover) -> None:
    types_table(section, model.types_)
    section.figure(
        lambda figure: draw_markers(model, figure),
        "Each marker's share of a type's molecules, over its highest. Spill-over puts one type's "
        "markers in others, and a marker that stays there is taken to be expressed." + _cut(model),
        (WIDTH, 1.6 + 0.32 * max(len(shown_types(model)), 5)),
    )


def _flows(section: Section, model: Spillover) -> None:
    side = 2.2 + 0.25 * max(len(shown_types(model)), 5)
    section.figure(
        lambda figure: draw_flows(model, figure.add_subplot()),
        "The percentage of each type's molecules that was removed, by its likeliest origin. "
        "Spill-over between cells of one type cannot be seen, and stays." + _cut(model),
        (min(side + 2, WIDTH), side),
    )


def _cells(section: Section, model: Spillover) -> None:
    section.figure(
        lambda figure: draw_cells(model, figure),
        "Neighbouring cells with much spill-over. Each molecule has the colour of its likeliest "
        "type, and a line goes around each cell's molecules as segmented.",
        (WIDTH, 5.4),
    )
    samples = model.cells_["sample"].value_counts()
    which = f" of {shorten(samples.index[0], 40)}, the largest sample" * (len(samples) > 1)
    section.figure(
        lambda figure: draw_section(model, samples.index[0], figure),
        f"The cells{which}, where they lie.",
        (WIDTH, 4.8),
    )


MOST_TYPES, MOST_MARKERS, MOST_DOTS = 24, 60, 60_000
_PALETTE = to_rgba_array([*COLOURS[:6], *colormaps["tab20b"](np.arange(18) * 7 % 20), GREY])


def shown_types(model: Spillover) -> pd.Index:
    sizes = model.types_["cells"]
    return sizes.index[sizes.index.isin(sizes[sizes > 0].nlargest(MOST_TYPES).index)]


def draw_markers(model: Spillover, figure: Figure) -> None:
    """Each marker's share of a type's molecules, over its highest in any type."""
    types = shown_types(model)
    each = max(min(MOST_MARKERS // len(types), 5), 1)
    markers = model.types_.loc[types, "markers"].str.split(", ").str[:each].explode()
    genes = pd.Index(markers[markers.isin(model.genes_)].unique())
    of_type = sparse.csr_array(pd.get_dummies(model.cells_["type"])[types].T, dtype=np.int32)
    cleaned = pd.DataFrame((of_type @ model.count_matrix_).toarray(), types, model.genes_)
    before, after = (
        counts[genes].div(counts.sum(axis=1).clip(lower=1), axis=0)
        for counts in (model.uncleaned_counts_.loc[types], cleaned)
    )
    top = np.maximum(before.max(), after.max())
    axes = figure.subplots(2, 1, sharex=True)
    for ax, shares, title in zip(axes, (before, after), ("As segmented", "Cleaned"), strict=True):
        image = ax.imshow(shares / top, "Blues", PowerNorm(0.5, 0, 1), aspect="auto")
        ax.set_yticks(range(len(types)), map(label, types), fontsize=8)
        ax.set_title(title)
    axes[1].set_xticks(range(len(genes)), map(label, genes), rotation=90, fontsize=7)
    figure.colorbar(image, ax=axes, shrink=0.4, ticks=[0, 0.1, 0.5, 1], label="relative level")


def draw_flows(model: Spillover, ax: Axes) -> None:
    types = shown_types(model)
    held = model.uncleaned_counts_.loc[types].sum(axis=1)
    shares = model.flows_.loc[types, [*types, AMBIENT]].div(held, axis=0).to_numpy()
    image = ax.imshow(shares, "Oranges", vmin=0, aspect="auto")
    for row, column in zip(*np.nonzero(shares >= 0.005), strict=True):
        ink = "white" if shares[row, column] > 0.6 * shares.max() else INK
        text = f"{100 * shares[row, column]:.0f}"
        ax.text(column, row, text, ha="center", va="center", fontsize=7, color=ink)
    ax.set_yticks(range(len(types)), map(label, types), fontsize=8)
    ax.set_xticks(range(len(types) + 1), map(label, [*types, AMBIENT]), rotation=90, fontsize=8)
    ax.set(xlabel="came from", ylabel="removed from cells of")
    ax.figure.colorbar(image, ax=ax, shrink=0.6, format=PercentFormatter(1, 0))


def draw_cells(model: Spillover, figure: Figure) -> None:
    table, types = model.examples_, shown_types(model)
    by_cell = table.groupby("segmented_cell", observed=True)[["x", "y"]]
    hulls = [shapely.multipoints(own.to_numpy()).convex_hull for _, own in by_cell]
    size = np.clip(40_000 / len(table), 1.5, 14)
    panels = (table, "As segmented"), (table[table["native"] >= 0.5], "Native molecules")
    for ax, (shown, title) in zip(figure.subplots(1, 2), panels, strict=True):
        ax.scatter(shown["x"], shown["y"], size, _colours(shown["type"], types), linewidths=0)
        rings = [shapely.get_coordinates(hull) for hull in hulls]
        ax.add_collection(LineCollection(rings, colors=INK, linewidths=0.5))
        ax.set(aspect="equal", title=title)
        ax.set_axis_off()
    _legend(figure, types[types.isin(table["type"])], types, "ambient or other")


def draw_section(model: Spillover, sample: object, figure: Figure) -> None:
    cells, types = model.cells_[model.cells_["sample"] == sample], shown_types(model)
    left, right = figure.subplots(1, 2)
    some = cells.iloc[:: len(cells) // MOST_DOTS + 1]
    size = np.clip(30_000 / len(some), 0.6, 30)
    left.scatter(some["x"], some["y"], size, _colours(some["type"], types), linewidths=0)
    left.set(aspect="equal", title="Type")
    left.set_axis_off()
    room = np.ptp(cells["x"]) * np.ptp(cells["y"]) / len(cells) / 2
    top = max(float(cells["foreign_share"].quantile(0.98)), 0.05)
    draw_tissue(
        cells[["x", "y", "foreign_share"]].assign(area=room), "foreign_share", (0, top), right
    )
    right.set_title("Foreign share")
    drawn = [*right.images, *right.collections][0]
    figure.colorbar(drawn, ax=right, shrink=0.5, format=PercentFormatter(1, 0))
    _legend(figure, types, types, "other" * (len(types) < model.cells_["type"].nunique()))


def _colours(kinds: pd.Series, types: pd.Index) -> np.ndarray:
    return _PALETTE[np.append(types.get_indexer(kinds.cat.categories), -1)[kinds.cat.codes]]


def _legend(figure: Figure, listed: pd.Index, types: pd.Index, rest: str) -> None:
    names = [*map(label, listed), rest][: len(listed) + bool(rest)]
    dots = [
        Line2D([], [], color=shade, marker="o", linestyle="")
        for shade in _PALETTE[[*types.get_indexer(listed), -1]][: len(names)]
    ]
    figure.legend(dots, names, loc="outside lower center", ncols=min(len(names), 7), fontsize=8)
