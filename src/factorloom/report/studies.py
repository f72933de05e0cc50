"""The report of a FactorRegression: on its own samples, or on new ones."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from os import PathLike
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from factorloom.report import study_plots as plots
from factorloom.report import study_words as words
from factorloom.report.page import WIDTH, Page, Section
from factorloom.report.study_tables import outlier_table
from factorloom.studies.design import study_labels
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.validation import Validation

_MOST_PANELS = 9
_HEADINGS = {
    "specific_factors": "specific factors",
    "nonzero_loadings": "non-zero loadings",
    "held_out_log_likelihood": "held-out log-likelihood",
    "standard_error": "standard error",
    "se": "standard error",
    "gain_se": "standard error of gain",
    "ci_low": "95% from",
    "ci_high": "95% to",
    "statistic": "F",
    "numerator_df": "df",
    "denominator_df": "residual df",
    "p_value": "p",
    "q_value": "q",
    "marginal_effect": "marginal effect",
    "marginal_q_value": "marginal q",
}


def write_study_report(
    model: FactorRegression,
    path: str | PathLike[str],
    X: pd.DataFrame | None = None,
    *,
    study: ArrayLike | None = None,
    covariates: pd.DataFrame | None = None,
    corrected: pd.DataFrame | None = None,
    validation: Validation | None = None,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    files: Collection[str] = (),
    columns: Collection[str] = (),
) -> None:
    """Write one self-contained HTML page about a fit.

    Parameters
    ----------
    model : a fitted FactorRegression.
    path : the file to write.
    X, study, covariates : optional
        The training data. With them the page shows the samples before and after correction.
    corrected : DataFrame, samples x features, optional
        `model.correct` of them, if it is at hand.
    validation : what `validate_studies` returned, optional.
    notes, warnings : sentences on how the data were read
        A label that they quote is shown only if the model has it too, or it is among `columns`.
        Samples that were dropped, or are only in a sheet, are counted.
    files : the names of the tables that lie beside the page, such as "loadings.csv".

    Examples
    --------
    >>> import factorloom as fl
    >>> data = fl.simulate_studies()
    >>> fl.write_study_report(fl.FactorRegression().fit(data.X, study=data.study), "report.html")
    """
    known = [*model.scores_.index, *labels_of(model), *columns]
    others = [note for note in model.notes_ if note not in warnings]
    notes, warnings = (
        words.without_strangers(notes, known),
        words.without_strangers(warnings, known),
    )
    page = Page(
        "Factor regression", "What the studies share, what is their own, and what is noise."
    )
    found = page.section("What was found")
    facts = {"samples": int(model.study_sizes_.sum()), "features": len(model.loadings_)}
    facts |= {"studies": len(model.studies_), "shared factors": model.n_factors_}
    found.facts(facts | {"study-specific factors": sum(model.n_specific_.values())})
    found.bullets(words.findings(model, validation))
    for warning in warnings or [words.how_it_was_fitted(model)] * (not model.converged_):
        found.warning(warning)

    read = page.section("What was read")
    first = [] if X is None else [words.what_was_read(pd.DataFrame(X), len(model.studies_))]
    read.bullets([*first, *notes, *others, words.how_it_was_fitted(model)])
    if len(model.dropped_features_):
        read.table(model.dropped_features_.rename_axis("feature").to_frame(), "Features set aside.")
    if len(outliers := outlier_table(model)):
        file = "outliers.csv" if "outliers.csv" in files else None
        read.table(outliers, "Outliers and duplicates, which did not shape the fit.", file=file)

    _variance(page.section("Variance explained"), model)
    if model.n_factors_ or any(model.n_specific_.values()):
        _loadings(page.section("Loadings"), model, files)
    if X is not None:
        if corrected is None:
            corrected = model.correct(X, study=study, covariates=covariates)
        # An outlier would be all that the plots show.
        usual = ~corrected.index.isin(model.dropped_samples_.index)
        before = model.normalise(X).where(corrected.notna())
        groups, section = study_labels(study, corrected.index)[usual], page.section("Samples")
        scores = model.scores_.drop(index=model.dropped_samples_.index)
        _samples(section, before[usual], corrected[usual], scores, groups)
        if len(held_out := model.held_out_log_likelihood_.dropna()):
            section.table(
                held_out.nsmallest(10)
                .rename("held-out log-likelihood")
                .rename_axis("sample")
                .to_frame(),
                f"The samples least like the others. The median is {held_out.median():,.0f}.",
            )
    if not model.coef_.empty:
        _effects(page.section("Covariate effects"), model, files)
    if validation is not None:
        _validation(page.section("Validation"), validation)
        if len(validation.prediction):
            _outcomes(page.section("Outcomes"), validation)
    page.write(path)


def labels_of(model: FactorRegression) -> list[Any]:
    """Its features, assays, studies, covariates and their levels."""
    levels = model.design_.levels
    named = [level for some in levels.values() for level in some or ()]
    return [*model.features_, *model.assays_.names, *model.studies_, *levels, *named]


def write_new_samples_report(
    path: str | PathLike[str],
    X: pd.DataFrame,
    corrected: pd.DataFrame,
    scores: pd.DataFrame,
    fit: pd.DataFrame,
    notes: Sequence[str],
    warnings: Sequence[str],
) -> None:
    """The page for samples that a saved model scored. `fit` has their study and log-likelihood."""
    page = Page(
        "New samples", "Scored and corrected by a saved model, whose loadings stayed fixed."
    )
    found = page.section("What was done")
    found.facts({"samples": len(X), "features": X.shape[1], "shared factors": scores.shape[1]})
    found.bullets(notes)
    for warning in warnings:
        found.warning(warning)
    section = page.section("Samples")
    if len(X) > 2:
        _samples(section, X, corrected, scores, fit["study"])
    table = fit.join(scores).sort_values("log_likelihood")
    caption = "The samples that the model finds least likely come first."
    section.table(table, caption, searchable=True, file="scores.csv and log_likelihood.csv")
    page.write(path)


def _panels(draws: Sequence[Callable[..., Axes]], across: int) -> Callable[[Figure], None]:
    def draw(figure: Figure) -> None:
        for position, plot in enumerate(draws):
            plot(ax=figure.add_subplot(-(-len(draws) // across), across, position + 1))

    return draw


def _grid(
    section: Section, draws: Sequence[Callable[..., Axes]], caption: str, height: float
) -> None:
    """Up to nine plots, three abreast."""
    if len(draws) > _MOST_PANELS:
        draws, caption = draws[:_MOST_PANELS], f"{caption} The first {_MOST_PANELS} are drawn."
    across = 2 if len(draws) == 4 else min(len(draws), 3)
    size = min(WIDTH, 5.4 * across), height * -(-len(draws) // across)
    section.figure(_panels(draws, across), caption, size)


def _wide(section: Section, draw: Callable[..., Axes], caption: str, height: float) -> None:
    section.figure(_panels([draw], 1), caption, (WIDTH, height))


def _variance(section: Section, model: FactorRegression) -> None:
    bars = min(len(model.studies_), plots.MOST_BARS)
    caption = "Where the variance within each study comes from, averaged over the features."
    if bars < len(model.studies_):
        caption += f" The {bars} largest studies are drawn."
    _wide(section, partial(plots.plot_variance_explained, model), caption, 1.3 + 0.17 * bars)
    table = (100 * model.variance_explained_).add_suffix(" (%)")
    table.insert(0, "own factors", list(model.n_specific_.values()))
    table.insert(0, "samples", model.study_sizes_)
    section.table(table)
    if len(views := model.view_variance_explained_) > 1:
        table = (100 * views).add_suffix(" (%)")
        table.insert(0, "features", model.views_[model.loadings_.index].value_counts())
        section.table(table, "The same for each assay. Above, all assays count alike.")


def _loadings(section: Section, model: FactorRegression, files: Collection[str]) -> None:
    section.text(
        "A loading says how far a feature moves with a factor. In the figures it is in standard "
        "deviations of the feature, so it is close to their correlation. Signs are arbitrary."
    )
    for draw, number, what in (
        (plots.plot_loadings, model.n_factors_, "Shared factors"),
        (plots.plot_specific_loadings, sum(model.n_specific_.values()), "Study-specific factors"),
    ):
        if number:
            rows = min(number, plots.MOST_FACTORS)
            caption = f"{what} on their leading features."
            caption += f" Only the first of the {number} are drawn." * (rows < number)
            _wide(section, partial(draw, model), caption, 1.6 + 0.22 * rows)
    if not model.n_factors_:
        return
    scaled = plots.standardised(model)[0]
    included = model.inclusion_ > 0.5
    leading = scaled.where(included)

    def names(sign: int) -> list[str]:
        tops = ((sign * column).nlargest(4) for _, column in leading.items())
        return [", ".join(map(str, top.index[top > 0])) for top in tops]

    shares = model.factor_variance_.mul(model.study_sizes_, axis=0).sum() / model.study_sizes_.sum()
    replication = model.factors_[: model.n_factors_].set_index("factor")["replication"]
    summary = {"variance (%)": 100 * shares, "replication": replication, "features": included.sum()}
    if len(views := model.view_factor_variance_) > 1:
        summary |= {f"of {name} (%)": 100 * row for name, row in views.iterrows()}
    table = pd.DataFrame({**summary, "rise with it": names(1), "fall with it": names(-1)})
    section.table(
        table.rename_axis("factor"),
        "Each shared factor, and its leading features. Replication is the correlation between its "
        "loadings in two halves of the studies, or of the samples.",
    )
    if (model.strengths_ != 1).any(axis=None):
        caption = (
            "Each shared factor's strength in each study. It is blank where the study lacks it."
        )
        section.table(
            model.strengths_.where(model.strengths_ > 0).T.rename_axis(
                index="factor", columns=None
            ),
            caption,
        )
    order = (-(scaled**2).sum(axis=1)).argsort(kind="stable")
    section.table(
        model.loadings_.where(included).iloc[order].rename_axis("feature"),
        "Shared loadings in the features' own units, blank where more likely zero than not.",
        searchable=True,
        file="loadings.csv" if "loadings.csv" in files else None,
    )


def _samples(
    section: Section,
    X: pd.DataFrame,
    corrected: pd.DataFrame,
    scores: pd.DataFrame,
    study: pd.Series,
) -> None:
    groups = study_labels(study, X.index)

    def before_and_after(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        plots.plot_components(X, groups, ax=left).set_title("Before correction")
        plots.plot_components(corrected, groups, ax=right).set_title("After correction")
        if legend := left.get_legend():
            legend.remove()

    some = f" {plots.MOST_POINTS:,} random samples are drawn." * (len(X) > plots.MOST_POINTS)
    caption = (
        "Principal component scores, coloured by study. Correction removes each study's means and "
        "noise level. Studies that differ in their covariates rightly stay apart."
    )
    section.figure(before_and_after, caption + some, (WIDTH, 3.9))
    if not scores.empty:
        pairs = [scores.iloc[:, at : at + 2] for at in (0, 2) if not at or scores.shape[1] > 3]
        draws = [partial(plots.plot_scores, pair, groups) for pair in pairs]
        _grid(section, draws, "Scores on the first shared factors." + some, 3.6)


def _effects(section: Section, model: FactorRegression, files: Collection[str]) -> None:
    tested = model.covariate_effects_["covariate"].unique()
    draws = [partial(plots.plot_covariate_effects, model, name) for name in tested]
    caption = (
        f"Each point is a feature; those in blue pass a false discovery rate of {plots.FDR:.0%}."
    )
    _grid(section, draws, caption, 3)
    section.bullets(model.test_notes_)
    hidden = ["marginal_standard_error", "marginal_p_value"]
    effects = model.covariate_effects_.drop(columns=hidden, errors="ignore")
    section.table(
        effects.sort_values("p_value", kind="stable").rename(columns=_HEADINGS),
        "The change in a feature for one unit of a covariate, or against its first level. A "
        "marginal effect is not adjusted for hidden factors.",
        index=False,
        searchable=True,
        file="covariate_effects.csv" if "covariate_effects.csv" in files else None,
    )
    if len(tests := model.covariate_tests_):
        section.table(
            tests.drop(columns="marginal_p_value")
            .sort_values("p_value", kind="stable")
            .rename(columns=_HEADINGS),
            "F tests of whether a feature differs at all among a covariate's levels.",
            index=False,
            searchable=True,
            file="covariate_tests.csv" if "covariate_tests.csv" in files else None,
        )


def _validation(section: Section, validation: Validation) -> None:
    section.text(
        "Everything was learned from the training folds, and judged on the samples left out."
    )
    section.bullets(validation.notes)
    section.table(
        validation.priors.rename(columns=_HEADINGS),
        "Factors and loadings are those of the fit to all samples. The log-likelihood is the mean "
        "for a held-out sample, and higher is better. The gain is over the covariates alone.",
    )
    if len(validation.priors) > 2:
        _grid(section, [partial(plots.plot_priors, validation)], "Gains, with 95% intervals.", 1.7)


def _outcomes(section: Section, validation: Validation) -> None:
    names = list(validation.held_out.columns)
    draws = [partial(plots.plot_prediction, validation, name) for name in names]
    caption = "Prediction in held-out samples, with 95% intervals. The line marks the baseline."
    _grid(section, draws, caption, 1.2 + 0.22 * len(validation.priors))
    section.table(
        validation.prediction.rename(columns=_HEADINGS),
        "Samples are compared within their study. Chance is 0.5 for concordance and AUC, 0 for R2.",
        index=False,
    )
    if validation.survival is not None:
        caption = (
            "Kaplan-Meier curves for the thirds of each study's risk, as predicted from the "
            "covariates and factors by models that had not seen the sample."
        )
        _grid(section, [partial(plots.plot_survival, validation)], caption, 3.6)
    if rows := min(validation.model.n_factors_, plots.MOST_FACTORS):
        draws = [partial(plots.plot_associations, validation, name) for name in names]
        caption = "Each factor's effect, given the other factors, the covariates and the study."
        caption += f" Only {rows} factors are drawn." * (rows < validation.model.n_factors_)
        _grid(section, draws, caption, 1.1 + 0.17 * rows)
    if len(validation.associations):
        section.table(
            validation.associations.rename(columns=_HEADINGS),
            "From all samples: for one standard deviation of a factor, or one unit of a covariate.",
            index=False,
            searchable=len(validation.associations) > 15,
        )
