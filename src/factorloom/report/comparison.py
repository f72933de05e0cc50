"""The report of a comparison between groups of cells, and its plots."""

from os import PathLike

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from factorloom.cells.differential.comparison import Comparison
from factorloom.cells.differential.gene_tests import FDR
from factorloom.cells.estimator import FISHFactor
from factorloom.report.cell_plots import plot_profiles
from factorloom.report.cell_words import factor_name, factor_words
from factorloom.report.page import WIDTH, Page
from factorloom.report.style import GREY, INK, axes_or_new, colour, count, label, shorten

GENES_NAMED, GENES_DRAWN, ACROSS, GROUPS_DRAWN = 5, 12, 4, 8


def write_comparison_report(
    model: FISHFactor, found: Comparison, path: str | PathLike[str], *, file: str | None = None
) -> None:
    """Write one self-contained HTML page about a comparison of groups.

    Parameters
    ----------
    model : a fitted FISHFactor.
    found : what its `comparison` returned.
    path : the file to write.
    file : the name of a file beside the page that holds the whole table.

    Examples
    --------
    >>> import factorloom as fl
    >>> molecules = fl.simulate_cells(20).molecules
    >>> molecules["half"] = molecules["cell"].factorize()[0] % 2
    >>> model = fl.FISHFactor(2).fit(molecules)
    >>> fl.write_comparison_report(model, model.comparison(molecules, by="half"), "report.html")
    """
    table = found.table.sort_values("p_value", kind="stable")
    called = table[table["q_value"] < FDR]
    by = shorten(found.groups.index.name, 60)
    page = Page("Differences between groups", f"Which genes lie otherwise in the cell, by {by}.")
    section = page.section("What was found")
    totals = {name: int(total) for name, total in found.groups.sum().items()}
    if found.shares is not None:  # a paired sample is in several groups
        totals["samples"] = found.shares.index.get_level_values(0).nunique()
    section.facts({"genes that differ": len(called), "groups": len(found.groups), **totals})
    section.bullets(comparison_findings(model, found))
    for caution in found.cautions:
        section.warning(caution)

    section = page.section("What was compared")
    section.bullets(found.notes)
    section.table(found.groups, "The first group is the reference.")
    section.figure(
        lambda figure: plot_profiles(model, ax=figure.add_subplot()),
        "The model's factors, which mean the same in every group.",
        (8, 2.8),
    )

    section = page.section("Genes")
    section.text(
        "A gene's weights are the shares of its molecules that come from each factor, and its "
        "shifts are a group's weights less the reference's. A change of abundance is no shift. Nor "
        "is a new shape that all genes of a factor take: that is a change of the factor itself."
    )
    section.figure(
        lambda figure: plot_shifts(model, found, ax=figure.add_subplot()),
        f"Each dot is a gene. Those that differ at a false discovery rate of {FDR} have the colour "
        "of the factor that they move to.",
        (8, 3.8),
    )
    drawn = called.head(GENES_DRAWN)
    n_rows = -(-len(drawn) // ACROSS)

    def draw_genes(figure: Figure) -> None:
        for position, gene in enumerate(drawn["gene"]):
            plot_gene(model, found, gene, ax=figure.add_subplot(n_rows, ACROSS, position + 1))

    if len(drawn):
        dots = "" if found.shares is None else " Dots are samples."
        section.figure(
            draw_genes,
            "The clearest differences: each group's weight on the factor that shifts most, shrunk "
            f"to the shared weight (dashed) and not adjusted for covariates.{dots}",
            (WIDTH, 2.1 * n_rows),
        )
    shown = table.drop(columns=["reference", "unit", *["group"] * (len(found.groups) == 2)])
    section.table(
        shown.rename(columns=lambda name: name.removesuffix("_value").replace("_", " ")),
        "Click a heading to sort."
        + " The shifts are those of the group that differs most." * (len(found.groups) > 2),
        index=False,
        searchable=True,
        file=file,
    )
    page.write(path)


def comparison_findings(model: FISHFactor, found: Comparison) -> list[str]:
    table = found.table.set_index("gene").sort_values("p_value", kind="stable")
    called = table[table["q_value"] < FDR]
    lines = [
        f"Of {count(table['p_value'].count(), 'gene')} tested, {len(called):,} "
        f"differ{'s' * (len(called) == 1)} between the groups at a false discovery rate of {FDR}."
    ]
    for gene, shifts in _shifts(called).dropna().head(GENES_NAMED).iterrows():
        source, target = (
            f"{factor.replace('_', ' ')} ({factor_words(model, factor)})"
            for factor in (shifts.idxmin(), shifts.idxmax())
        )
        group, reference = (shorten(name, 30) for name in called.loc[gene, ["group", "reference"]])
        lines.append(
            f"{shorten(gene, 30)}: in {group}, against {reference}, {shifts.abs().sum() / 2:.0%} "
            f"of its molecules move, chiefly from {source} to {target}."
        )
    return lines


def plot_shifts(model: FISHFactor, found: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each gene's evidence, against the share of its molecules that move."""
    ax, table = axes_or_new(ax), found.table.set_index("gene").dropna()
    shifts, called = _shifts(table), table["q_value"] < FDR
    moved = (shifts.abs().sum(axis=1) / 2).clip(upper=1)
    evidence = -np.log10(table["p_value"].clip(lower=1e-300))
    target = shifts.to_numpy().argmax(axis=1)
    ax.scatter(moved[~called], evidence[~called], 12, GREY, linewidths=0)
    ax.scatter(moved[called], evidence[called], 18, list(map(colour, target[called])), linewidths=0)
    for gene in evidence[called].nlargest(GENES_NAMED).index:
        place = (moved[gene], evidence[gene])
        ax.annotate(label(gene, 16), place, (4, 2), textcoords="offset points", fontsize=8)
    keys = [
        Patch(color=colour(k), label=factor_name(model, shifts.columns[k]))
        for k in np.unique(target[called])
    ]
    if keys:
        ax.legend(handles=keys, title="Moves to", loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlabel="Share of its molecules that move", ylabel="-log10 p")
    ax.set_xlim(0, max(1.15 * moved.to_numpy().max(initial=0), 0.05))
    return ax


def plot_gene(model: FISHFactor, found: Comparison, gene: str, *, ax: Axes | None = None) -> Axes:
    """One gene's weight, in each group and sample, on the factor that shifts most."""
    ax, weights = axes_or_new(ax), found.weights.xs(gene, level=1)
    factor = (weights.max() - weights.min()).idxmax()
    shared = found.shared_weights.loc[gene, factor]
    farthest = (weights[factor].iloc[1:] - shared).abs().nlargest(GROUPS_DRAWN - 1).index
    groups = [weights.index[0], *weights.index[weights.index.isin(farthest)]]
    shade = colour(weights.columns.get_loc(factor))
    ax.bar(range(len(groups)), weights.loc[groups, factor], 0.7, color=shade, alpha=0.6)
    ax.axhline(shared, color=INK, linewidth=0.8, linestyle="--")
    if found.shares is not None:
        for position, group in enumerate(groups):
            shares = found.shares[factor, gene].xs(group, level=1)
            across = position + np.linspace(-0.3, 0.3, len(shares) + 2)[1:-1]
            ax.scatter(across, shares, 10, INK, linewidths=0, clip_on=False, zorder=3)
    turn, side = (45, "right") if len(groups) > 2 else (0, "center")
    names = [label(group, 14) for group in groups]
    ax.set_xticks(range(len(groups)), names, fontsize=8, rotation=turn, ha=side)
    ax.set(title=label(gene, 20), ylim=(0, 1))
    ax.set_ylabel(factor_name(model, factor), fontsize=8)
    return ax


def _shifts(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(regex="^shift_").rename(columns=lambda name: name.removeprefix("shift_"))
