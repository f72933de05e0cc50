"""Plots of a FactorRegression and its validation. Each takes Matplotlib axes and returns them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from sklearn.utils.extmath import randomized_svd

from factorloom.errors import InputError, name_some
from factorloom.parallel import limit_blas
from factorloom.report.style import (
    COLOURS,
    DIVERGING,
    GREY,
    INK,
    QUIET,
    axes_or_new,
    colour,
    label,
    marker,
)
from factorloom.studies.design import distinct_labels, study_labels
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.validation import BASELINE, Validation

MOST_BARS, MOST_FACTORS, MOST_FEATURES = 40, 24, 64
MOST_POINTS, MOST_GROUPS = 3000, 12
FDR = 0.05


def plot_variance_explained(model: FactorRegression, *, ax: Axes | None = None) -> Axes:
    """Each study's variance, divided among covariates, shared and specific factors, and noise."""
    ax = axes_or_new(ax)
    largest = np.sort(np.argsort(-model.study_sizes_.to_numpy(), kind="stable")[:MOST_BARS])
    shares, rows = model.variance_explained_.iloc[largest], np.arange(len(largest))
    names = {"shared": "shared factors", "specific": "study-specific factors"}
    left = shares.cumsum(axis=1) - shares
    for part, shade in zip(shares, (COLOURS[2], COLOURS[0], COLOURS[1], GREY), strict=True):
        ax.barh(rows, shares[part], 0.7, left[part], color=shade, label=names.get(part, part))
    sizes = model.study_sizes_.iloc[largest]
    ax.set_yticks(rows, [f"{label(study)} (n = {size:,})" for study, size in sizes.items()])
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="Share of a feature's variance")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)
    return ax


def standardised(model: FactorRegression) -> tuple[pd.DataFrame, dict[Any, pd.DataFrame]]:
    """Shared and specific loadings over each feature's standard deviation within studies."""
    shared, specific = model.loadings_, model.specific_loadings_
    own = np.column_stack([(table.to_numpy() ** 2).sum(axis=1) for table in specific.values()])
    # In the usual unit.
    variance = (model.noise_variance_ + own) / model.units_**2
    variance += (shared.to_numpy() ** 2).sum(axis=1, keepdims=True)
    pooled, deviations = np.average(variance, axis=1, weights=model.study_sizes_), variance**0.5
    deviations *= model.units_
    scaled = {study: table.div(deviations[study], axis=0) for study, table in specific.items()}
    return shared.div(pooled**0.5, axis=0), scaled


def plot_loadings(model: FactorRegression, *, ax: Axes | None = None) -> Axes:
    """The shared factors' standardised loadings on their leading features."""
    return _heat_map(standardised(model)[0], axes_or_new(ax))


def plot_specific_loadings(model: FactorRegression, *, ax: Axes | None = None) -> Axes:
    """The same for each study's own factors, or its first ones where there are many."""
    named = [own.add_prefix(f"{study!s:.24}: ") for study, own in standardised(model)[1].items()]
    ranks = np.concatenate([np.arange(own.shape[1]) for own in named])
    first = np.sort(np.argsort(ranks, kind="stable")[:MOST_FACTORS])
    return _heat_map(pd.concat(named, axis=1).iloc[:, first], axes_or_new(ax))


def _heat_map(loadings: pd.DataFrame, ax: Axes) -> Axes:
    loadings = loadings.iloc[:, :MOST_FACTORS]
    if loadings.empty:
        return _say("No factors", ax)
    size = loadings.abs().to_numpy()
    # Every factor's first feature, then every factor's second, and so on.
    chosen = pd.unique(np.argsort(-size, axis=0, kind="stable").ravel())[:MOST_FEATURES]
    chosen = chosen[np.lexsort((-size[chosen].max(axis=1), size[chosen].argmax(axis=1)))]
    shown = loadings.iloc[chosen].T
    image = ax.imshow(shown, DIVERGING, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    # As ticks, so many names would double the time that the figure takes.
    ax.set_xticks([])
    below: dict[str, Any] = {
        "rotation": 90,
        "fontsize": 7.5,
        "ha": "center",
        "va": "top",
        "color": QUIET,
    }
    for at, name in enumerate(shown.columns):
        ax.text(at, len(shown) - 0.3, label(name, 20), **below)
    ax.set_yticks(range(len(shown)), [label(name, 36) for name in shown.index])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    height = min(1, 8 / len(shown))
    key = ax.inset_axes((1.015, 1 - height, 0.012, height))
    ax.figure.colorbar(image, cax=key, ticks=[-1, 0, 1], label="loading")
    return ax


def plot_scores(scores: pd.DataFrame, groups: Any = None, *, ax: Axes | None = None) -> Axes:
    """The first two columns of `scores`, with a colour and a shape for each group."""
    ax = axes_or_new(ax)
    if scores.empty:
        return _say("No factors", ax)
    codes, names = distinct_labels(study_labels(groups, scores.index))
    rows = some_rows(len(scores))
    codes, points = codes[rows], scores.to_numpy()[rows]
    heights = points[:, 1] if scores.shape[1] > 1 else rows
    size = float(np.clip(4000 / len(rows), 4, 26))
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        here = codes == code
        style: dict[str, Any] = {"color": colour(code), "marker": marker(code), "linewidths": 0}
        name = label(names[code], 20)
        ax.scatter(points[here, 0], heights[here], size, alpha=0.75, label=name, **style)
    ax.set_xlabel(label(scores.columns[0]))
    ax.set_ylabel(label(scores.columns[1]) if scores.shape[1] > 1 else "sample")
    if 1 < len(names) <= MOST_GROUPS:
        handles, texts = ax.get_legend_handles_labels()
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        ax.legend(handles, texts, markerscale=(26 / size) ** 0.5, handletextpad=0.1, **place)
    return ax


def some_rows(n_rows: int) -> np.ndarray:
    """As many rows as a scatter plot can show, the same ones each time."""
    return np.sort(np.random.default_rng(0).permutation(n_rows)[:MOST_POINTS])


def plot_components(X: pd.DataFrame, groups: Any = None, *, ax: Axes | None = None) -> Axes:
    """The first two principal components of the standardised table: before or after `correct`."""
    rows = some_rows(len(X))
    part = X.iloc[rows, some_rows(X.shape[1])]
    values = ((part - part.mean()) / part.std().where(lambda sd: sd > 0)).fillna(0).to_numpy()
    with limit_blas():
        left, lengths, _ = randomized_svd(values, min(2, *values.shape), n_iter=3, random_state=0)
    shares = lengths**2 / max((values**2).sum(), 1e-300)
    names = [f"component {k} ({share:.0%})" for k, share in enumerate(shares, 1)]
    groups = study_labels(groups, X.index).iloc[rows]
    return plot_scores(pd.DataFrame(left * lengths, part.index, names), groups, ax=ax)


def plot_covariate_effects(
    model: FactorRegression, covariate: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """One covariate's effect on every feature against its evidence; by default the first's."""
    ax = axes_or_new(ax)
    if model.coef_.empty:
        return _say("No covariates", ax)
    covariate = _one_of(
        covariate, list(model.covariate_effects_["covariate"].unique()), "covariate"
    )
    effects = model.covariate_effects_[model.covariate_effects_["covariate"] == covariate]
    evidence = -np.log10(effects["p_value"].clip(lower=1e-300))
    found = effects["q_value"] < FDR
    for rows, shade in ((~found, GREY), (found, COLOURS[0])):
        ax.scatter(
            effects["effect"][rows], evidence[rows], 12, shade, linewidths=0, rasterized=True
        )
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.locator_params(nbins=5)
    ax.set(xlabel="Effect", ylabel="\N{MINUS SIGN}log10 p")
    ax.set_title(f"{label(covariate)}: {found.sum():,} of {len(found):,}")
    return ax


def plot_priors(validation: Validation, *, ax: Axes | None = None) -> Axes:
    """Each prior's gain in held-out log-likelihood over the covariates alone."""
    ax = axes_or_new(ax)
    table = validation.priors.drop(BASELINE)
    _intervals(table.index, table["gain"], 1.96 * table["gain_se"], 0, ax)
    ax.set_xlabel("Held-out log-likelihood gained, for each sample")
    return ax


def plot_prediction(
    validation: Validation, outcome: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """How well each model predicts an outcome in held-out samples."""
    ax = axes_or_new(ax)
    outcome = _one_of(outcome, list(validation.held_out.columns), "outcome")
    table = validation.prediction[validation.prediction["outcome"] == outcome]
    _intervals(table["model"], table["value"], 1.96 * table["se"], table["value"].iloc[0], ax)
    ax.set(xlabel=f"Held-out {table['metric'].iloc[0]}", title=label(outcome))
    return ax


def plot_associations(
    validation: Validation, outcome: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Each shared factor's effect on an outcome, with its 95% interval."""
    ax = axes_or_new(ax)
    outcome = _one_of(outcome, list(validation.held_out.columns), "outcome")
    if not validation.model.n_factors_:
        return _say("No factors", ax)
    table = validation.associations[validation.associations["outcome"] == outcome]
    table = table.iloc[: min(validation.model.n_factors_, MOST_FACTORS)]
    measure = table["measure"].iloc[0]
    reach = [table["effect"] - table["ci_low"], table["ci_high"] - table["effect"]]
    _intervals(table["term"], table["effect"], reach, float(measure.endswith("ratio")), ax)
    if measure.endswith("ratio") and table["ci_high"].max() > 10 * table["ci_low"].min():
        ax.set_xscale("log")
    ax.set(xlabel=f"{measure.capitalize()} for one standard deviation", title=label(outcome))
    return ax


def plot_survival(validation: Validation, *, ax: Axes | None = None) -> Axes:
    """Kaplan-Meier curves, with 95% bands, for the thirds of held-out risk within each study."""
    if validation.survival is None:
        raise InputError("This validation has no survival outcome. Give it time= and event=.")
    ax = axes_or_new(ax)
    styles = {"low": (COLOURS[0], "-"), "middle": ("#6E7781", "--"), "high": (COLOURS[5], "-")}
    for name, group in validation.survival.groupby("risk_group", observed=True):
        counts = group.groupby("time")["event"].agg(["sum", "size"])
        at_risk, events = counts["size"][::-1].cumsum()[::-1], counts["sum"]
        alive = np.r_[1, (1 - events / at_risk).cumprod()]
        greenwood = np.r_[0, (events / at_risk / (at_risk - events).clip(lower=1)).cumsum()]
        reach, times = 1.96 * alive * np.sqrt(greenwood), np.r_[0, counts.index]
        shade, dashes = styles[name]
        ax.step(times, alive, dashes, where="post", c=shade, label=f"{name} (n = {len(group):,})")
        band = alive - reach, alive + reach
        ax.fill_between(times, *band, step="post", color=shade, alpha=0.12, linewidth=0)
    ax.set(xlabel=label(validation.held_out.columns[0]), ylabel="Share without the event")
    ax.set(xlim=(0, None), ylim=(0, 1.02))
    ax.legend(title="Held-out risk", loc="upper right")
    return ax


def _intervals(names: Any, values: Any, reach: Any, reference: float, ax: Axes) -> None:
    rows = np.arange(len(values))
    ax.axvline(reference, color=GREY, linewidth=1)
    ax.errorbar(values, rows, xerr=np.nan_to_num(reach), fmt="o", color=COLOURS[0], markersize=4)
    ax.set_yticks(rows, [label(name) for name in names])
    ax.set_ylim(len(rows) - 0.4, -0.6)


def _one_of(name: str | None, names: list[str], what: str) -> str:
    if not names or (name is not None and name not in names):
        raise InputError(f"There is no such {what}. There are: {name_some(names, 12) or 'none'}.")
    return names[0] if name is None else name


def _say(text: str, ax: Axes) -> Axes:
    ax.text(0.5, 0.5, text, ha="center", va="center", color=INK, transform=ax.transAxes)
    ax.set_axis_off()
    return ax
