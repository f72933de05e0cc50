"""What a user should know of a table, and of its fit, before reading the results."""

import numpy as np
import pandas as pd

from factorloom.errors import name_some
from factorloom.studies.engine.state import SHARED
from factorloom.studies.fitted import Fitted
from factorloom.studies.results import Results
from factorloom.studies.samples import Assays, Samples
from factorloom.studies.scales import TOO_SPARSE

MOST_NAMED = 10


def input_notes(samples: Samples, assays: Assays) -> list[str]:
    """What looks amiss in the features that are fitted as they are, from evenly spaced rows."""
    plain = np.array([scale is None for scale in assays.scales])[assays.codes]
    if not plain.any():
        return []
    values = samples.values if plain.all() else samples.values[:, plain]
    features = samples.features[plain]
    # About 50,000 values, in at least 20 rows.
    step = max(min(values.size // 50_000, len(values) // 20), 1) if len(values) > 40 else 1
    rows = values[::step]
    notes = []
    if np.fmin.reduce(rows, axis=None) >= 0 and np.fmax.reduce(rows, axis=None) > 30:
        # A study in larger units would pass for a long tail, so each is divided by its mean.
        by_study = (
            pd.DataFrame(rows).mean(axis=1).groupby(samples.study.to_numpy()[::step], sort=False)
        )
        scaled = rows / by_study.transform("mean").to_numpy()[:, None].clip(1e-300)
        centred = np.nan_to_num(
            scaled - np.nansum(scaled, axis=0) / (rows >= 0).sum(axis=0).clip(1)
        )
        power = (centred**2).mean(axis=0)
        skew = (centred**3).mean(axis=0)[power > 0] / power[power > 0] ** 1.5
        seen = rows[rows >= 0]
        whole = bool((seen == np.round(seen)).all())
        if len(skew) and np.median(skew) > (0.05 if whole else 0.8):
            advice = ' For sequencing counts, pass likelihood="counts".' if whole else ""
            notes.append(
                f"The values look like raw {'counts' if whole else 'amounts'}, untransformed, and "
                "the model expects roughly normal ones. Take logs first: --log on the command "
                f"line, or numpy.log1p(X).{advice}"
            )
    steps = np.diff(values[:20], axis=0)
    counters = [
        features[j]
        for j in np.flatnonzero((steps == 1).all(axis=0))
        if len(steps) > 8 and (np.diff(values[:, j]) > 0).all()
    ]
    if counters:
        notes.append(
            f"Feature {name_some(counters)} counts the rows, as an identifier would. "
            "Leave it out if it is no measurement."
        )
    return notes


def fit_notes(model: Results, fitted: Fitted, carriers: pd.Index) -> list[str]:
    """`carriers` are the samples that each made a factor by themselves."""
    return _on_scales(model, fitted) + _on_outliers(model, carriers) + _on_the_fit(model, fitted)


def _on_scales(model: Results, fitted: Fitted) -> list[str]:
    assays, training, notes = model.assays_, fitted.training, []
    for view, (name, scale) in enumerate(zip(assays.names, assays.scales, strict=True)):
        values = "The values" if len(assays.names) == 1 else f"The values of {name!r}"
        if (depths := training.size_factors.get(view)) is not None:
            notes.append(
                f"{values} were taken for sequencing counts, and all results are on the scale of "
                f"log(1 + count / size factor). The size factors run from {depths.min():.2g} to "
                f"{depths.max():.2g}."
            )
        elif scale:
            notes.append(
                f"{values} were taken for raw intensities, and all results are on the scale of "
                "log(1 + x)."
            )
    if n_sparse := np.count_nonzero(training.reasons == TOO_SPARSE):
        notes.append(f"{n_sparse:,} gene(s) have too few counts to fit, and were set aside.")
    if assays.limits is not None:
        censored = (training.samples.values <= assays.limits).sum(axis=0)
        note = (
            f"{censored.sum():,} value(s) of {np.count_nonzero(censored):,} feature(s) were taken "
            "to lie below a detection limit, and not to be measurements."
        )
        if assays.censors_gaps.any():
            note += " Missing values are among them, as they go with low abundance."
        notes.append(note)
    if len(dropped := model.features_[~np.isin(training.reasons, ["", TOO_SPARSE])]):
        notes.append(
            f"{len(dropped):,} feature(s) were set aside, as they do not vary or have too "
            f"few values: {name_some(dropped)}."
        )
    return notes


def _on_outliers(model: Results, carriers: pd.Index) -> list[str]:
    notes = []
    if len(dropped := model.dropped_samples_):
        named = "; ".join(f"{str(name)!r} ({why})" for name, why in dropped[:MOST_NAMED].items())
        notes.append(
            f"{len(dropped):,} sample(s) were left out of the fit and the tests, as outliers: "
            f"{named}{'; and others' if len(dropped) > MOST_NAMED else ''}."
        )
    if len(strays := model.stray_values_):
        named = "; ".join(
            f"{value:.6g} for {str(feature)!r} in {str(sample)!r}"
            for sample, feature, value in strays[:3].itertuples(index=False)
        )
        notes.append(
            f"{len(strays):,} stray value(s) lie far from all others, and were taken as missing: "
            f"{named}{'; and others' if len(strays) > 3 else ''}."
        )
    if len(copies := model.duplicate_features_):
        notes.append(
            f"{len(copies):,} feature(s) are duplicates, and share the loadings of the feature "
            f"that they copy: {name_some(copies.index)}, of {name_some(copies)}."
        )
    if len(carriers):
        notes.append(
            f"The unusual sample(s) {name_some(carriers, MOST_NAMED)} each made a factor alone, "
            "which is no factor and counts as noise."
        )
    return notes


def _on_the_fit(model: Results, fitted: Fitted) -> list[str]:
    data, solution, notes = fitted.data, fitted.solution, []
    names = np.array(model.studies_, dtype=object)
    if solution.pooled.any():
        notes.append(
            f"Study {name_some(names[solution.pooled])} has too few samples for noise variances "
            "of its own, so it has the pooled ones."
        )
    if solution.n_emptied:
        notes.append(
            f"The fixed spike emptied {solution.n_emptied} factor(s) that the data support, as it "
            "hides small loadings. inference='variational' keeps them."
        )
    if (unmeasured := ~data.measured.all(axis=0)).any():
        notes.append(
            f"{unmeasured.sum():,} feature(s) are missing or constant throughout a study "
            f"({name_some(names[~data.measured.all(axis=1)])}). They were fitted on the others."
        )
    if not len(solution.columns):
        notes.append("No factor was kept: the model is a regression with independent noise.")
    if not _split_is_identified(fitted):
        notes.append(
            "The split between shared and study-specific factors is not identified: their "
            "loadings overlap, or the features are too few for so many factors. Each study's "
            "covariance is unaffected."
        )
    for study in np.flatnonzero(fitted.units != 1)[:MOST_NAMED]:
        notes.append(
            f"Study {str(names[study])!r} seems to be in other units: its factors and its noise "
            f"are both {fitted.units[study]:.3g} times the usual ones. The model allows for that."
        )
    levels = np.sqrt(np.median(solution.noise, axis=1))
    if not model.rescales_ and (ratio := levels.max() / levels.min()) > 3:
        notes.append(
            f"The noise of study {str(names[levels.argmax()])!r} is {ratio:,.0f} times that of "
            f"{str(names[levels.argmin()])!r}. Shared loadings have one size in all studies, so "
            "if their units differ, standardise each study first."
        )
    if not solution.converged:
        notes.append(f"The fit had not converged after {solution.n_steps:,} EM steps.")
    return notes


def _split_is_identified(fitted: Fitted) -> bool:
    """Whether no direction lies in every study's own columns, nor one of those among the shared."""
    data, columns = fitted.data, fitted.solution.columns
    owner, loadings = columns.owner, columns.loadings
    if (owner == SHARED).all():
        return True
    if len(data.sizes) == 1 or (len(owner) > data.n_features and len(data.sizes) < 4):
        return False
    bases = [
        np.linalg.qr(loadings[owner == group].T)[0] for group in range(SHARED, len(data.sizes))
    ]
    stacked = np.hstack(bases[1:])
    in_all = np.linalg.norm(stacked, 2) ** 2 > 0.95 * np.count_nonzero(~data.tiny)
    overlaps = (bases[0].T @ basis for basis in bases[1:])
    return not in_all and all(not x.size or np.linalg.norm(x, 2) < 0.99 for x in overlaps)
