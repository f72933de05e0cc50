"""The report of a comparison between groups of cells, and its plots."""

from os import PathLike

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from factorloom.cells.differential.comparison import Comparison
from factorloom.cells.differential.gene_tests import FDR
from factorloom.cells.differential.overall import MEASURES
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
    table = found.table
    called = table[table["q_value"] < FDR]
    by = shorten(found.groups.index.name, 60)
    title = "Changes along a predictor" if found.continuous else "Differences between groups"
    page = Page(title, f"How the positions of molecules in the cell change with {by}.")
    section = page.section("What was found")
    totals = {
        name: int(total) for name, total in found.groups[["cells", "molecules"]].sum().items()
    }
    if found.samples is not None:  # a paired sample is in several groups
        totals = {"samples": found.samples.index.get_level_values(0).nunique(), **totals}
    if not found.continuous:
        totals = {"groups": len(found.groups), **totals}
    section.facts({"genes that differ": len(called), **totals})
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

    if len(found.overall):
        _add_overall(page, found)
    if table["p_value"].count():
        _add_genes(page, model, found, file)
    page.write(path)


def _add_overall(page: Page, found: Comparison) -> None:
    section = page.section("All genes together")
    section.text(
        "The nuclear fraction is the share of molecules in the nucleus. The radial position runs "
        "from 0 in the cell's middle to 1 at its edge, and is 0.5 for an even spread. Each gene is "
        "compared with itself, so a change of abundance moves neither."
    )

    def draw(figure: Figure) -> None:
        for position, measure in enumerate(found.overall["measure"]):
            plot_overall(found, measure, ax=figure.add_subplot(1, len(MEASURES), position + 1))

    dots = "" if found.samples is None else " Dots are samples."
    section.figure(draw, f"Each group's mean, not adjusted for covariates.{dots}", (8, 2.8))
    section.table(_with_headings(found.overall.drop(columns="unit")), index=False)


def _add_genes(page: Page, model: FISHFactor, found: Comparison, file: str | None) -> None:
    table = found.table.sort_values("p_value", kind="stable")
    called = table[table["q_value"] < FDR]
    section = page.section("Genes")
    section.text(
        "A gene's weights are the shares of its molecules that come from each factor, and its "
        "shifts are a group's weights less the reference's. A change of abundance is no shift. Nor "
        "is a move that all genes make: that is a change of the factors themselves."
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
    if len(found.groups) == 2:
        shown, caption = table.drop(columns=["unit", "group", "reference"]), ""
    else:
        shown = table.drop(columns="unit")
        caption = " The shifts are those of the group that differs most clearly."
    section.table(
        _with_headings(shown),
        f"Click a heading to sort.{caption}",
        index=False,
        searchable=True,
        file=file,
    )


def _with_headings(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=lambda name: name.removesuffix("_value").replace("_", " "))


def comparison_findings(model: FISHFactor, found: Comparison) -> list[str]:
    return [*_overall_findings(found), *_gene_findings(model, found)]


def _overall_findings(found: Comparison) -> list[str]:
    changed = found.overall[found.overall["q_value"] < FDR]
    lines = [
        f"All genes together: {_which_groups(found, row)}, the {row['measure'].replace('_', ' ')} "
        f"{'rises' if row['shift'] > 0 else 'falls'} from {row['reference_mean']:.2f} to "
        f"{row['group_mean']:.2f} (q = {row['q_value']:.2g})."
        for _, row in changed.iterrows()
    ]
    if lines or found.overall.empty:
        return lines
    measures = " or ".join(found.overall["measure"].str.replace("_", " "))
    return [f"All genes together: no change of {measures} was found."]


def _which_groups(found: Comparison, row: pd.Series) -> str:
    if found.continuous:
        by = shorten(found.groups.index.name, 30)
        return f"as {by} goes from {row['reference']:.4g} to {row['group']:.4g}"
    return f"in {shorten(row['group'], 30)}, against {shorten(row['reference'], 30)}"


def _gene_findings(model: FISHFactor, found: Comparison) -> list[str]:
    table = found.table.set_index("gene").sort_values("p_value", kind="stable")
    called = table[table["q_value"] < FDR]
    if not table["p_value"].count():
        return ["No gene could be tested on its own."]
    verb = "change" if found.continuous else "differ"
    how = (
        f"with {shorten(found.groups.index.name, 30)}" if found.continuous else "between the groups"
    )
    beyond = ", beyond what all share," if (found.overall["q_value"] < FDR).any() else ""
    lines = [
        f"Of {count(table['p_value'].count(), 'gene')} tested, {len(called):,} "
        f"{verb}{'s' if len(called) == 1 else ''} {how}{beyond} at a false discovery rate of {FDR}."
    ]
    for gene, shifts in _shifts(called).dropna().head(GENES_NAMED).iterrows():
        source, target = (
            f"{factor.replace('_', ' ')} ({factor_words(model, factor)})"
            for factor in (shifts.idxmin(), shifts.idxmax())
        )
        lines.append(
            f"{shorten(gene, 30)}: {_which_groups(found, called.loc[gene])}, "
            f"{shifts.abs().sum() / 2:.0%} of its molecules move, chiefly from {source} to "
            f"{target}."
        )
    return lines


def plot_shifts(model: FISHFactor, found: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each gene's evidence, against the share of its molecules that move."""
    ax, table = axes_or_new(ax), found.table.set_index("gene").dropna()
    shifts, called = _shifts(table), table["q_value"] < FDR
    moved = shifts.abs().sum(axis=1) / 2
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
    samples = None if found.shares is None else found.shares[factor, gene]
    _draw_groups(ax, weights[factor], samples, shared, colour(weights.columns.get_loc(factor)))
    ax.axhline(shared, color=INK, linewidth=0.8, linestyle="--")
    ax.set_title(label(gene, 20))
    ax.set_ylabel(factor_name(model, factor), fontsize=8)
    return ax


def plot_overall(found: Comparison, measure: str, *, ax: Axes | None = None) -> Axes:
    """One measure of all genes together, in each group and sample."""
    ax, means = axes_or_new(ax), found.groups[measure].dropna()
    samples = None if found.samples is None else found.samples[measure]
    _draw_groups(ax, means, samples, means.iloc[0], GREY)
    ax.set_ylabel(measure.replace("_", " ").capitalize())
    return ax


def _draw_groups(
    ax: Axes, means: pd.Series, samples: pd.Series | None, usual: float, shade: str
) -> None:
    """Bars for the first group and those farthest from `usual`, and a dot for each sample."""
    farthest = (means.iloc[1:] - usual).abs().nlargest(GROUPS_DRAWN - 1).index
    groups = [means.index[0], *means.index[means.index.isin(farthest)]]
    ax.bar(range(len(groups)), means.loc[groups], 0.7, color=shade, alpha=0.6)
    if samples is not None:
        for position, group in enumerate(groups):
            own = samples.xs(group, level=1)
            across = position + np.linspace(-0.3, 0.3, len(own) + 2)[1:-1]
            ax.scatter(across, own, 10, INK, linewidths=0, clip_on=False, zorder=3)
    turn, side = (45, "right") if len(groups) > 2 else (0, "center")
    names = [label(group, 14) for group in groups]
    ax.set_xticks(range(len(groups)), names, fontsize=8, rotation=turn, ha=side)
    ax.set_ylim(0, 1)


def _shifts(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(regex="^shift_").rename(columns=lambda name: name.removeprefix("shift_"))
