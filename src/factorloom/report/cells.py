"""The report of a FISHFactor. It needs the model alone, and never the input."""

from collections.abc import Callable, Collection
from functools import partial
from os import PathLike

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.utils.validation import check_is_fitted

from factorloom.cells.differential.gene_sums import N_ZONES
from factorloom.cells.differential.gene_tests import FDR
from factorloom.cells.estimator import FISHFactor
from factorloom.cells.fitted.anatomy import DEPTH_PATTERNS, FactorImages
from factorloom.cells.fitted.final_pass import WELL_DETERMINED
from factorloom.report import cell_maps as maps
from factorloom.report import cell_plots as plots
from factorloom.report import cell_words as words
from factorloom.report.page import WIDTH, Page, Section
from factorloom.report.style import GREY, colour, label
from factorloom.report.tissue import types_table

MOST_FACTORS, CELLS_DRAWN, GENES_DRAWN, SAMPLES_DRAWN = 6, 4, 4, 4
# With fewer molecules of a leading gene in its best cell, cells are pooled to show it.
FEWEST_DOTS = 15

_HEADINGS = {
    "pattern": "pattern",
    "nuclear_fraction": "in nucleus",
    "expected_nuclear_fraction": "expected",
    "p_value": "p",
    "q_value": "q",
}
_TESTED = (
    " p and q test whether a gene differs from the other molecules of its cells or, if it is alone "
    "in them, from an even spread. These also give the share expected in the nucleus."
)


def write_cell_report(
    model: FISHFactor, path: str | PathLike[str], *, files: Collection[str] = ()
) -> None:
    """Write one self-contained HTML page about a fit.

    Parameters
    ----------
    model : a fitted FISHFactor.
    path : the file to write.
    files : the names of the tables that lie beside the page, such as "genes.csv".

    Examples
    --------
    >>> import factorloom as fl
    >>> model = fl.FISHFactor(2).fit(fl.simulate_cells(10).molecules)
    >>> fl.write_cell_report(model, "report.html")
    """
    check_is_fitted(model)
    page = Page("Subcellular patterns", "Where molecules lie in cells, and which genes lie alike.")
    found = page.section("What was found")
    found.facts(
        {
            "cells": len(model.cells_),
            "genes": len(words.seen_genes(model)),
            "molecules": int(model.cells_["molecules"].sum()),
            "factors" if model.n_factors_ > 1 else "factor": model.n_factors_,
        }
    )
    found.bullets(words.findings(model))
    for caution in words.cautions(model):
        found.warning(caution)
    read = page.section("What was read")
    read.bullets([*words.what_was_read(model), words.how_it_was_fitted(model)])

    if model.rank_evidence_ is not None and len(model.rank_evidence_) > 1:
        _rank(page.section("Number of factors"), model)
    _factors(page.section("Factors"), model)
    genes = page.section("Genes")
    if model.n_factors_ > 1:
        _weights(genes, model)
        _leading_genes(genes, model)
    if len(named := words.named_genes(model)):
        _gene_profiles(genes, named)
    _gene_table(genes, model, "genes.csv" if "genes.csv" in files else None)
    if model.types_ is not None:
        types = page.section("Cell types")
        types_table(types, model.types_)
        if model.genes_by_type_ is not None:
            file = "genes_by_type.csv"
            _genes_by_type(types, model.genes_by_type_, file if file in files else None)
    if model.n_factors_ > 1 and len(model.cells_) > 1:
        _tissue(page.section("Cells"), model)
    page.write(path)


def _rank(section: Section, model: FISHFactor) -> None:
    section.text(
        "Some molecules were held out, and factors were added for as long as each one more made "
        "clearly better predictions of their genes from their positions. One factor scores 0: it "
        "means no gene-specific pattern."
    )
    section.figure(
        lambda figure: plots.plot_rank_evidence(model, ax=figure.add_subplot()),
        "The choice is ringed. Bars are two standard errors of the gain over one factor fewer.",
        (5.4, 2.8),
    )


def _factors(section: Section, model: FISHFactor) -> None:
    section.text(
        "A factor is a pattern that some genes share. Each cell has its own version of it, with a "
        "mean of 1 over the cell."
    )
    # A cell in 3-D is drawn twice, and each panel takes time.
    cells = maps.typical_cells(model)[: CELLS_DRAWN - (model.dimensions == 3)]
    images = [model.factor_images(cell, maps.PIXELS) for cell in cells]
    titles, cut = _factor_titles(model)
    tops = [maps.brightest(images, position) for position in range(len(titles))]

    def draw(row: int, column: int, ax: Axes, side: bool = False) -> None:
        maps.draw_factor(images[column], row, side=side, top=tops[row], ax=ax)
        if row == 0:
            # The sample and the id go on two lines, so that a long sample never hides the id.
            name = "\n".join(label(part, 26) for part in cells[column].rsplit(":", 1))
            ax.set_title(name, loc="center", y=1, fontsize=8)

    caption = "Typical cells. A solid line is the cell's edge, and any dashed one its nucleus."
    _grid(section, titles, len(cells), draw, caption + cut, scale="")
    if model.dimensions == 3:
        caption = "The same cells from the side, with z upwards and not to scale."
        _grid(section, titles, len(cells), partial(draw, side=True), caption, 1.15, scale="")
    section.figure(
        lambda figure: plots.plot_profiles(model, ax=figure.add_subplot()),
        "Each factor's mean profile across cells, from which its description is drawn. Where a "
        "cell has no outline, its edge is estimated from its molecules.",
        (8, 3.2),
    )


def _weights(section: Section, model: FISHFactor) -> None:
    section.text("A gene's weights are the shares of its molecules that come from each factor.")
    caption = "The weights, with white lines between clusters of genes."
    if len(model.weights_) > plots.MOST_GENES:
        caption += f" Of {len(model.weights_):,} genes, the leading and best determined are shown."
    section.figure(
        lambda figure: plots.plot_weights(model, ax=figure.add_subplot()),
        caption,
        (min(WIDTH, 3.5 + 0.25 * len(model.weights_)), 1.5 + 0.22 * model.n_factors_),
    )


def _leading_genes(section: Section, model: FISHFactor) -> None:
    titles, cut = _factor_titles(model)
    factors, molecules = model.factors_.iloc[: len(titles)], model.examples_
    genes = [words.leading_genes(model, factor, GENES_DRAWN) for factor in factors.index]
    counts = [_count_by_cell(molecules, leading) for leading in genes]
    # One cell for a whole row, so that its genes can be compared.
    cells = [np.log1p(table).sum(axis=1).idxmax() for table in counts]
    dots = np.concatenate([table.loc[cell] for table, cell in zip(counts, cells, strict=True)])
    caption = "Each factor's leading genes, with their numbers of molecules, over all in grey. "
    if np.median(dots) < FEWEST_DOTS and len(counts[0]) > CELLS_DRAWN:
        pooled = maps.pool_cells(model, molecules)
        shown: dict[str, tuple[pd.DataFrame, FactorImages | None]]
        shown = dict.fromkeys(cells, (pooled, None))
        caption += (
            f"One cell holds too few, so {pooled['cell'].nunique():,} typical cells are laid over "
            "one round cell. That shows distance from the middle, but not one-sided patterns."
        )
    else:
        shown = {
            cell: (molecules[molecules["cell"] == cell], model.factor_images(cell, maps.PIXELS))
            for cell in set(cells)
        }
        caption += "Each row shows one typical cell."
    from_side = factors["pattern"].isin(DEPTH_PATTERNS).to_numpy()
    caption += " Patterns in depth are seen from the side." * int(from_side.any())

    def draw(row: int, column: int, ax: Axes) -> None:
        if column < len(genes[row]):
            table, images = shown[cells[row]]
            gene = genes[row][column]
            maps.draw_gene(table, gene, colour(row), images, side=from_side[row], ax=ax)

    _grid(section, titles, max(map(len, genes)), draw, caption + cut)


def _count_by_cell(molecules: pd.DataFrame, genes: pd.Index) -> pd.DataFrame:
    own = pd.DataFrame({gene: molecules["gene"] == gene for gene in genes}, molecules.index)
    return own.groupby(molecules["cell"], observed=True).sum()


def _gene_profiles(section: Section, named: pd.DataFrame) -> None:
    shown = named.iloc[: words.MOST_GENES_TOLD]
    zones = np.arange(1, N_ZONES + 1)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for ax, (gene, row) in zip(panels, shown.iterrows(), strict=True):
            density, low, high = (
                row[[f"density_{zone}{end}" for zone in zones]].to_numpy(float)
                for end in ("", "_low", "_high")
            )
            ax.axhline(1, color=GREY, linewidth=1)
            ax.fill_between(zones, low, high, color=colour(0), alpha=0.25, linewidth=0)
            ax.plot(zones, density, color=colour(0), marker="o", markersize=3.5)
            ax.set_xticks([1, N_ZONES], [row["profile_from"], "edge"])
            ax.set_title(f"{label(gene, 16)}\n{row['pattern']}")
        panels[0].set(ylabel="Density over an even spread", ylim=(0, None))

    caption = "The radial profiles of the clearest genes, with 95% intervals."
    section.figure(draw, caption, (min(WIDTH, 1 + 1.8 * len(shown)), 2.6))


def _genes_by_type(section: Section, table: pd.DataFrame, file: str | None) -> None:
    called = table[table["q_value"] < FDR].sort_values("p_value", kind="stable")
    if called.empty:
        section.text("No gene has a pattern of its own within a cell type.")
        return
    section.table(
        called[["gene", "type", "molecules", *_HEADINGS]].rename(columns=_HEADINGS),
        f"The genes with a pattern within a cell type, at a false discovery rate of {FDR}.",
        index=False,
        searchable=True,
        file=file,
    )


def _gene_table(section: Section, model: FISHFactor, file: str | None) -> None:
    genes = model.genes_.sort_values("molecules", ascending=False, kind="stable")
    first, tested = [name for name in ("molecules", *_HEADINGS) if name in genes], ""
    if "q_value" in genes:
        genes, tested = genes.sort_values("p_value", kind="stable"), _TESTED
    first = [_HEADINGS.get(name, name) for name in first]
    genes = genes.rename(columns=_HEADINGS)
    if model.n_factors_ == 1:
        section.table(genes[first], f"The genes.{tested}", searchable=True, file=file)
        return
    percent = (100 * model.weights_).round().astype(int).add_suffix(" (%)")
    table = genes[[*first, "leading_factor", "cluster"]].join(percent)
    table[["largest_sd", "well_determined"]] = genes[["largest_sd", "well_determined"]]
    section.table(
        table.rename(columns=lambda name: name.replace("_", " ")),
        "Click a heading to sort. A gene's weights are well determined when none has a posterior "
        f"standard deviation (sd) above {WELL_DETERMINED}. The others lean towards the average "
        f"gene's.{tested}",
        searchable=True,
        file=file,
    )


def _tissue(section: Section, model: FISHFactor) -> None:
    cells, (titles, cut) = model.cells_, _factor_titles(model)
    factors = list(model.weights_)
    # Without the cells' names, which are slow to copy by the million.
    needed = {name: cells[name].array for name in ("sample", "x", "y", "area", *factors)}
    by_sample = pd.DataFrame(needed, copy=False).groupby("sample", observed=True)
    sizes = by_sample.size()
    section.text(
        "A factor's share of a cell is the share of its molecules that come from that factor. It "
        "follows which genes the cell expresses."
    )
    if (
        model.factors_["spillover"].notna() & model.factors_["neighbour_correlation"].notna()
    ).any():
        found = "Some was found" if model.factors_["spillover"].any() else "None was clear"
        section.text(
            f"Cells that touch were checked for any spill-over that is left. {found}. The "
            "check cannot see molecules from cells that were not fitted, or lie above or below."
        )
    largest = sizes.nlargest(SAMPLES_DRAWN).index.sort_values()
    samples = [by_sample.get_group(name) for name in largest]
    limits = [maps.share_range(model, factor) for factor in factors[: len(titles)]]
    caption = "The cells where they lie, coloured by each factor's share." + cut
    if max(map(len, samples)) > maps.MOST_DISCS:
        caption += " In a large sample, each pixel is the mean of the cells in it."
    if len(sizes) > len(samples):
        caption += f" The {len(samples)} largest of {len(sizes):,} samples are drawn."

    def draw(row: int, column: int, ax: Axes) -> None:
        maps.draw_tissue(samples[column], factors[row], limits[row], ax)
        if row == 0:
            ax.set_title(label(largest[column], 22), loc="center", y=1, fontsize=8)

    def draw_abreast(figure: Figure) -> None:
        for position, title in enumerate(titles):
            ax = figure.add_subplot(n_rows, across, position + 1, title=title)
            maps.draw_tissue(samples[0], factors[position], limits[position], ax)
            _colour_scale(ax, ax.inset_axes((1.03, 0.2, 0.04, 0.6)), "%")

    if len(samples) > 1:
        _grid(section, titles, len(samples), draw, caption, scale="%")
        means = by_sample[factors].mean().rename(columns=lambda name: name.replace("_", " "))
        table = sizes.rename("cells").to_frame().join(means).rename_axis("sample")
        section.table(table, "Each factor's mean share in each sample.")
    else:
        across = 2 if len(titles) in (2, 4) else 3
        n_rows = -(-len(titles) // across)
        shape = np.clip(np.ptp(cells["y"]) / (np.ptp(cells["x"]) or 1), 0.35, 1)
        section.figure(draw_abreast, caption, (WIDTH, n_rows * (0.4 + 7.8 / across * shape)))


def _factor_titles(model: FISHFactor) -> tuple[list[str], str]:
    titles = [words.factor_name(model, factor) for factor in model.weights_.columns[:MOST_FACTORS]]
    return titles, f" The first {MOST_FACTORS} factors are drawn." * (
        len(titles) < model.n_factors_
    )


def _grid(
    section: Section,
    titles: list[str],
    n_columns: int,
    draw: Callable[[int, int, Axes], None],
    caption: str,
    row_height: float = 1.8,
    scale: str | None = None,
) -> None:
    """A row for each factor. Placing the panels here is far quicker than Matplotlib's layout."""
    left, right, top = 1.15, 0.1 if scale is None else 0.7, 0.2
    column_width = min((WIDTH - left - right) / n_columns, 2.4)
    width, height = left + n_columns * column_width + right, top + len(titles) * row_height

    def place(figure: Figure, x: float, y: float, across: float, up: float) -> Axes:
        return figure.add_axes((x / width, y / height, across / width, up / height))

    def draw_all(figure: Figure) -> None:
        figure.set_layout_engine("none")
        for row, title in enumerate(titles):
            bottom, tall = height - top - (row + 1) * row_height + 0.05, row_height - 0.28
            middle = (bottom + tall / 2) / height
            lines = title.replace(": ", "\n").replace(", ", ",\n")
            figure.text(0, middle, lines, va="center", fontsize=10)
            for column in range(n_columns):
                ax = place(figure, left + column * column_width, bottom, column_width - 0.1, tall)
                ax.set_axis_off()
                ax.set_title("", y=1)  # or Matplotlib measures the hidden ticks to place it
                draw(row, column, ax)
            if scale is not None:
                bar = place(figure, width - right + 0.05, bottom + 0.15 * tall, 0.09, 0.7 * tall)
                _colour_scale(ax, bar, scale)

    section.figure(draw_all, caption, (width, height))


def _colour_scale(drawn: Axes, bar: Axes, unit: str) -> None:
    scale = drawn.figure.colorbar(
        [*drawn.images, *drawn.collections][0],
        cax=bar,
        ticks=MaxNLocator(3),
        format=PercentFormatter(1, 0) if unit == "%" else None,
    )
    scale.outline.set(visible=False)
    bar.tick_params(labelsize=8, length=2)
