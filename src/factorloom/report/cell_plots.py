"""Charts of a FISHFactor. Each takes Matplotlib axes and returns them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from factorloom.cells.estimator import FISHFactor
from factorloom.errors import InputError
from factorloom.report.cell_words import factor_name, leading_genes, seen_genes
from factorloom.report.style import (
    COLOURS,
    GREY,
    INK,
    SEQUENTIAL,
    axes_or_new,
    colour,
    label,
    marker,
)

MOST_GENES = 75


def plot_weights(model: FISHFactor, *, ax: Axes | None = None) -> Axes:
    """The weights as a heat map, with genes in their clusters.

    Of a large panel it shows each factor's leading genes, and then the best determined.
    """
    ax, weights = axes_or_new(ax), model.weights_
    each = max(MOST_GENES // (2 * model.n_factors_), 1)
    leading = [gene for factor in weights for gene in leading_genes(model, factor, each)]
    surest = seen_genes(model)["largest_sd"].nsmallest(MOST_GENES).index
    shown = weights.loc[pd.Index([*leading, *surest]).unique()[:MOST_GENES]]
    cluster = model.genes_.loc[shown.index, "cluster"].to_numpy()
    chief = shown.groupby(cluster).transform("mean").to_numpy().argmax(axis=1)
    order = np.lexsort((-shown.to_numpy()[np.arange(len(shown)), chief], cluster))

    image = ax.imshow(shown.iloc[order].T, SEQUENTIAL, aspect="auto", vmin=0, vmax=1)
    for edge in np.flatnonzero(np.diff(cluster[order])):
        ax.axvline(edge + 0.5, color="white", linewidth=2)
    names = [label(gene, 16) for gene in shown.index[order]]
    # Plain text is drawn several times faster than as many ticks.
    style = {"rotation": 90, "fontsize": 6 if len(names) > 50 else 8, "ha": "center", "va": "top"}
    ax.set_xticks([])
    longest = sorted(names, key=len)[-5:]  # which the layout need make room for
    for column, name in enumerate(names):
        text = ax.text(column, -0.02, name, style, transform=ax.get_xaxis_transform())
        text.set_in_layout(name in longest)
    ax.set_yticks(range(model.n_factors_), [factor_name(model, factor) for factor in weights])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.figure.colorbar(image, ax=ax, label="Weight", pad=0.01, aspect=12)
    return ax


def plot_profiles(model: FISHFactor, *, ax: Axes | None = None) -> Axes:
    """Each factor's mean density from the nucleus, or the cell's middle, to its edge."""
    ax, profiles = axes_or_new(ax), model.profiles_
    for position, (factor, values) in enumerate(profiles.items()):
        style: dict[str, Any] = {"color": colour(position), "marker": marker(position), "ms": 3.5}
        ax.plot(profiles.index, values, label=factor_name(model, factor), **style)
    ax.axhline(1, color=GREY, linewidth=1, zorder=0)
    if profiles.index[0] < 0:
        ax.axvspan(-1, 0, color="#F0F2F5", zorder=-1)
        ax.set_xticks(
            [-1, 0, 1], ["Middle of\nthe nucleus", "Edge of\nthe nucleus", "Cell's\nedge"]
        )
    else:
        ax.set_xticks([0, 1], ["Cell's middle", "Cell's edge"])
    ax.set(ylabel="Density over the cell's mean", ylim=(0, max(1.08 * profiles.max(axis=None), 2)))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-model.n_factors_ // 14))
    return ax


def plot_rank_evidence(model: FISHFactor, *, ax: Axes | None = None) -> Axes:
    """How well each number of factors predicted held-out molecules. The chosen is ringed."""
    evidence: pd.DataFrame = model.rank_evidence_
    if evidence is None:
        raise InputError('The number of factors was given. Fit with n_factors="auto" for evidence.')
    ax, chosen = axes_or_new(ax), evidence[evidence["chosen"]]
    errors = 2 * evidence["standard_error"].fillna(0)
    ax.errorbar(evidence.index, evidence["score"], errors, marker="o", color=COLOURS[0])
    ring: dict[str, Any] = {"markersize": 13, "markerfacecolor": "none", "color": INK}
    ax.plot(chosen.index, chosen["score"], "o", **ring)
    ax.set(xticks=evidence.index, xlabel="Factors", ylabel="Held-out score (nats a molecule)")
    ax.margins(0.1)
    return ax
