"""The FactorRegression estimator: its settings, and the calls that users make."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from factorloom.errors import InputError, name_some
from factorloom.io.studies.reader import StudyData, read_studies
from factorloom.parallel import limit_blas
from factorloom.studies import notes, prediction, storage
from factorloom.studies.design import Design, label_text, looks_like_labels, subject_codes
from factorloom.studies.diagnostics import ALL_ONE_SAMPLE, Diagnostics
from factorloom.studies.effects import Observations, effect_tables, read_contrasts
from factorloom.studies.engine.priors import SPIKE_VARIANCE
from factorloom.studies.fitted import Fitted
from factorloom.studies.gaussian import StudyGaussian
from factorloom.studies.results import Results
from factorloom.studies.samples import Assays, Samples
from factorloom.studies.settings import check_choice, check_settings, engine_settings, rank_bounds
from factorloom.studies.training import Training


def observations(
    fitted: Fitted, diagnostics: Diagnostics, subjects: np.ndarray | None
) -> Observations:
    """The fitted samples and features, in the usual unit, with the scores of every column."""
    training, data, columns = fitted.training, fitted.data, fitted.solution.columns
    rows, samples = training.rows, training.samples
    studies = np.empty(len(samples.index), int)
    for study, own in enumerate(samples.groups.values()):
        studies[own] = study
    if not training.encoded.size:
        return Observations(samples.values, training.design, training.encoded, studies)

    scores = np.zeros((len(studies), len(columns)))
    for study, own in enumerate(samples.groups.values()):
        places = columns.of_study(study)
        scores[np.ix_(own, places)] = diagnostics.scores[study] * columns.strengths[places, study]
    is_whole = (len(rows), len(training.kept)) == samples.values.shape and not len(
        training.strays[0]
    )
    values = samples.values if is_whole else training.values(rows, training.kept)
    if (training.units != 1).any():
        values = values / training.units[studies[rows], None]
    views = np.unique(training.assays.codes[training.kept])
    depths = [training.size_factors.get(view, np.ones(len(studies)))[rows] for view in views]
    return Observations(
        values,
        training.design,
        training.encoded[rows],
        studies[rows],
        weights=data.weights / data.coverage,
        scores=scores[rows],
        limits=training.limits,
        size_factors=np.column_stack(depths) if training.size_factors else None,
        are_counts=np.isin(views, list(training.size_factors))[data.views.codes],
        subjects=None if subjects is None else np.unique(subjects[rows], return_inverse=True)[1],
        views=data.views.codes,
    )


LARGE_TABLE = 5e6  # values
_ROUTED = {"study": True, "covariates": True}
_LABELS_AS_Y = (
    "The labels given as y were not used, and all samples were fitted as one study. "
    "If they are studies, pass them as study=."
)


class FactorRegression(Results, TransformerMixin, BaseEstimator):
    """Sparse factor regression for one study or several.

    A sample of study s is ``theta v + mean_s + Phi f + Lambda_s l + e``: the effect of its
    covariates, the study's mean, shared factors, the study's own factors, and noise whose variance
    depends on the feature and the study. Missing values are left out of the likelihood. Where the
    data ask for it, the variational fit lets Phi differ between studies, in strength and in shape.

    Parameters
    ----------
    n_factors : "auto" or int
        Shared factors. With ``inference="map"`` and a spike-and-slab prior a number is, as in the
        papers, the columns allowed, and those left empty are dropped.
    n_specific : "auto", int or {study: int or "auto"}
        Each study's own factors.
    prior : {"nonlocal", "normal", "flat"}
        The slab of the spike-and-slab prior on loadings, or no spike at all. "ml" ignores it.
    likelihood : {"auto", "gaussian", "counts", "intensities"}
        Sequencing counts, or their log(1 + x), are fitted as log(1 + count / size factor), and
        genes with too few are set aside. Raw intensities are fitted as log(1 + x). Results are on
        that scale. "auto" recognises both, in each view.
    inference : {"variational", "map", "ml"}
        Loadings integrated over, the papers' posterior mode, or maximum likelihood.
    reference : {covariate: level}, optional
        The level that the others are tested against. By default it is the first in sorted order.
    contrasts : list of str
        Further effects to test, such as "high-low" or "(a+b)/2-control".
    interactions : list of str
        Such as "sex:treatment".
    views : {feature: assay} or a label for each feature, optional
        For several assays of the same samples.
    detection_limits : "auto", None, number or {feature: number}
        Values at or under a limit are left-censored. Unless it is None, so are zeros that stand
        apart from the positive values.
    outliers : {"auto", "keep"}
        "auto" keeps bad samples, stray values and duplicated features out of a variational fit.
    criterion : {"bic", "aic"}
        What chooses the ranks under "ml".
    max_factors : int
        The most factors that "auto" gives the shared group, or any one study.
    spike_variance, slab_variance, inclusion_a, inclusion_b, noise_df, noise_scale, coef_variance
        The papers' l0, l1, a, b, eta, xi and psi, used by "map". The slab's default is 0.2842
        if non-local and 0.8526 if normal. "variational" learns its own.
    tol : float
        A fit stops when three passes gain less than this for each parameter.
    loading_tol : float
        "map" under a spike-and-slab prior stops instead, as the authors' code does, when no
        standardised loading moves by this much in a pass.
    max_iter : int
        The most passes for one set of columns.
    random_state : int, RandomState or None
        Seeds the singular vectors that start the fit, where a table is too large for exact ones.

    Attributes
    ----------
    n_factors_ : int
    n_specific_ : {study: int}
    studies_ : list
    study_sizes_ : Series
    loadings_, loadings_sd_, inclusion_ : DataFrame, features x shared factors
        Loadings in the table's units, their standard deviations, and the probability that each
        is not zero (1 in a dense fit).
    specific_loadings_, specific_loadings_sd_, specific_inclusion_ : {study: DataFrame}
    strengths_ : DataFrame, studies x shared factors
        What multiplies the loadings in each study. It is zero where the study lacks the factor.
    departures_ : {study: DataFrame}
        What each study adds to `loadings_`, for the factors that need it. Often empty.
    units_ : Series
        Each study's unit over the usual one. The strengths and the noise include it.
    factors_ : DataFrame
        A row for each factor: its variance, the studies that have it, and how well it replicates.
    n_nonzero_loadings_ : int
        Shared and specific loadings with an inclusion probability above a half.
    coef_ : DataFrame, features x encoded covariates
    covariate_effects_ : DataFrame
        feature, covariate, effect, standard_error, p_value and q_value, adjusted for hidden
        factors; and the last four unadjusted, as marginal_effect and so on.
    covariate_tests_ : DataFrame
        The F test of each covariate or interaction that has several columns.
    likelihood_ : "gaussian", "counts", "intensities" or "mixed"
    size_factors_ : Series or None
        For counts, each training sample's depth over the usual one. A DataFrame for several views.
    views_, detection_limits_ : Series by feature
    study_means_, noise_variance_ : DataFrame, features x studies
        The means are those at covariates of zero, or at their first level. `removed_means_` are
        the same, shrunk towards the overall mean, as `correct` removes them.
    variance_explained_ : DataFrame, studies x (covariates, shared, specific, noise)
    factor_variance_ : DataFrame, studies x shared factors
    view_variance_explained_, view_factor_variance_ : the same for each view
    scores_ : DataFrame, training samples x shared factors
    log_likelihood_ : float
        Of the values that were fitted, in their units.
    held_out_log_likelihood_ : Series
        Each training sample's, nearly as if it had been left out of the fit.
    dropped_samples_, stray_values_, duplicate_features_ : Series, DataFrame, Series
        The outliers, and the feature that each duplicate copies.
    wild_covariates_ : Series
        Values of covariates that were not believed. Scores and corrections take the mean for them.
    noise_loadings_ : {study: DataFrame}
        Columns that one sample carries. `noise_variance_` includes them. Often empty.
    objective_trace_, n_columns_trace_ : ndarray
        The objective, on standardised data, and the number of columns as the fit went.
    converged_ : bool
    n_iter_ : int
    dropped_features_ : Series
        The reason for each feature that was set aside. `dropped_means_` has their study means.
    notes_, test_notes_ : list of str
        The second say where effects could not be adjusted for hidden factors.
    metadata_ : dict
        Empty after a fit. Plain data put here is saved with the model.

    References
    ----------
    Avalos-Pacheco, Rossell and Savage (2022), Bayesian Analysis 17, 33-66. De Vito, Bellio, Trippa
    and Parmigiani (2019), Biometrics 75, 337-346. De Vito and Avalos-Pacheco, arXiv:2304.13077.

    Examples
    --------
    >>> from factorloom.studies.simulate import simulate_studies
    >>> data = simulate_studies(n_factors=3, n_specific=1, random_state=0)
    >>> FactorRegression().fit(data.X, study=data.study, covariates=data.covariates).n_factors_
    3
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__transform: ClassVar = _ROUTED
    __metadata_request__score: ClassVar = _ROUTED

    def __init__(
        self,
        n_factors: int | str = "auto",
        n_specific: int | str | Mapping[Any, int | str] = "auto",
        *,
        prior: str = "nonlocal",
        likelihood: str = "auto",
        inference: str = "variational",
        reference: Mapping[str, Any] | None = None,
        contrasts: Sequence[str] = (),
        interactions: Sequence[str] = (),
        views: Any = None,
        detection_limits: Any = "auto",
        outliers: str = "auto",
        criterion: str = "bic",
        max_factors: int = 100,
        spike_variance: float = SPIKE_VARIANCE,
        slab_variance: float | None = None,
        inclusion_a: float = 1.0,
        inclusion_b: float = 1.0,
        noise_df: float = 1.0,
        noise_scale: float = 1.0,
        coef_variance: float = 1.0,
        tol: float = 1e-3,
        loading_tol: float = 0.05,
        max_iter: int = 5000,
        random_state: Any = 0,
    ) -> None:
        self.n_factors = n_factors
        self.n_specific = n_specific
        self.prior = prior
        self.likelihood = likelihood
        self.inference = inference
        self.reference = reference
        self.contrasts = contrasts
        self.interactions = interactions
        self.views = views
        self.detection_limits = detection_limits
        self.outliers = outliers
        self.criterion = criterion
        self.max_factors = max_factors
        self.spike_variance = spike_variance
        self.slab_variance = slab_variance
        self.inclusion_a = inclusion_a
        self.inclusion_b = inclusion_b
        self.noise_df = noise_df
        self.noise_scale = noise_scale
        self.coef_variance = coef_variance
        self.tol = tol
        self.loading_tol = loading_tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        study: Any = None,
        covariates: Any = None,
        subject: Any = None,
    ) -> Self:
        """Fit to a samples-by-features table.

        `study` holds a label for each sample, and `covariates` a row of numbers, booleans, dates
        or text. `subject` labels repeated measures of one person or animal, for the tests. All are
        matched to a DataFrame by their index. `y` is for scikit-learn's pipelines and is not used,
        so labels given there with no `study` are taken for a slip.
        """
        check_settings(self)
        samples = Samples.read(X, study, covariates, least=3)
        if study is None and y is not None and looks_like_labels(y):
            _question_labels(y)
        self.assays_ = Assays.learn(samples, self.views, self.likelihood, self._limits_setting())
        # On small products, threads that share a busy machine are many times slower than one.
        is_large = samples.values.size > LARGE_TABLE and len(samples.features) > 500
        with nullcontext() if is_large else limit_blas():
            self._fit(samples, subject_codes(subject, samples.index, by_label=samples.labelled))
        self.metadata_ = {}
        suspicions = notes.input_notes(samples, self.assays_)
        self.notes_[:0] = suspicions
        for note in suspicions:
            warnings.warn(note, stacklevel=2)
        if not self.converged_:
            warnings.warn(f"{self.notes_[-1]} Raise max_iter.", ConvergenceWarning, stacklevel=2)
        return self

    def _limits_setting(self) -> Any:
        """The papers' models have no detection limits."""
        if self.inference == "variational":
            return self.detection_limits
        if not (self.detection_limits is None or isinstance(self.detection_limits, str)):
            raise InputError('Values below a detection limit need inference="variational".')
        return None

    def _fit(self, samples: Samples, subjects: np.ndarray | None) -> None:
        self.rescales_ = self.inference == "variational"
        self.is_robust_ = self.rescales_ and self.outliers == "auto"
        design = Design.learn(samples.covariates, self.reference, self.interactions)
        contrasts = read_contrasts(self.contrasts, design)
        training = Training.of(samples, self.assays_, design, self.is_robust_)
        bounds = partial(rank_bounds, self, studies=list(samples.groups))
        seed = check_random_state(self.random_state).randint(2**31)
        fitted = Fitted.of(training, bounds, engine_settings(self), seed, self.is_robust_)
        diagnostics = Diagnostics.of(fitted)
        # Where their number is free, a column that one sample carries is no factor.
        is_free = bounds(fitted.data).free & self.is_robust_
        lone = is_free[fitted.solution.columns.owner + 1] & (diagnostics.carrier >= 0)
        carriers = samples.index[np.unique(diagnostics.carrier[lone])]
        if (useless := lone & (diagnostics.carried > ALL_ONE_SAMPLE)).any():
            fitted, lone = fitted.take(np.flatnonzero(~useless)), lone[~useless]
            diagnostics = Diagnostics.of(fitted)
        self._label(fitted, diagnostics, lone)
        tables = effect_tables(
            observations(fitted, diagnostics, subjects), self.coef_.index, contrasts,
            plain=self.inference != "variational", estimates=self.coef_.to_numpy(),
        )  # fmt: skip
        self.covariate_effects_, self.covariate_tests_ = tables.effects, tables.tests
        self.test_notes_ = tables.notes
        self.notes_ = notes.fit_notes(self, fitted, carriers)

    def _read(self, X: Any, study: Any, covariates: Any) -> Samples:
        return self.assays_.normalised(self._read_as_given(X, study, covariates))[0]

    def _read_as_given(self, X: Any, study: Any, covariates: Any) -> Samples:
        check_is_fitted(self)
        study = prediction.only_study(self) if study is None else study
        samples = Samples.read(X, study, covariates, least=1, names=list(self.design_.levels))
        self.assays_.check_scale(samples)
        return samples

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        *,
        study: Any = None,
        covariates: Any = None,
        subject: Any = None,
    ) -> pd.DataFrame:
        """Fit, and return the training samples' scores on the shared factors.

        A pipeline passes its classes as `y`, so labels there earn only a line in `notes_`.
        """
        self.fit(X, study=study, covariates=covariates, subject=subject)
        if study is None and y is not None and looks_like_labels(y):
            self.notes_.append(_LABELS_AS_Y)
        return self.scores_.copy()

    def transform(
        self, X: Any, *, study: Any = None, covariates: Any = None, method: str = "regression"
    ) -> pd.DataFrame:
        """Scores on the shared factors: posterior means, or with "bartlett" unbiased estimates.

        Here and in the other methods, features are matched by name and an absent one is missing.
        A study that the fit did not see has its mean and noise estimated from its rows in `X`.
        """
        return prediction.scores(self, self._read(X, study, covariates), _is_bartlett(method))

    def specific_scores(
        self, X: Any, *, study: Any = None, covariates: Any = None, method: str = "regression"
    ) -> dict[Any, pd.DataFrame]:
        """For each study in `X`, its samples' scores on its own factors."""
        samples = self._read(X, study, covariates)
        return prediction.specific_scores(self, samples, _is_bartlett(method))

    def score_samples(self, X: Any, *, study: Any = None, covariates: Any = None) -> pd.Series:
        """The log-likelihood of each row's observed values, in the table's units."""
        return prediction.log_likelihoods(self, self._read(X, study, covariates))

    def score(self, X: Any, y: Any = None, *, study: Any = None, covariates: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(self.score_samples(X, study=study, covariates=covariates).mean())

    def _score_plausible(self, X: Any, *, study: Any, covariates: Any) -> pd.Series:
        """Each row's log-likelihood without its stray values."""
        return prediction.log_likelihoods(self, self._read(X, study, covariates), is_robust=True)

    def impute(self, X: Any, *, study: Any = None, covariates: Any = None) -> pd.DataFrame:
        """`X` with each missing or censored value replaced by its expectation, given its row."""
        samples = self._read_as_given(X, study, covariates)
        result = prediction.impute(self, samples)
        return pd.DataFrame(result, samples.index, samples.features, copy=False)

    def normalise(self, X: Any) -> pd.DataFrame:
        """`X` on the scale of the results: counts as log(1 + count / size factor)."""
        check_is_fitted(self)
        samples = Samples.read(X, None, None, least=1)
        self.assays_.check_scale(samples)
        samples = self.assays_.normalised(samples)[0]
        return pd.DataFrame(samples.values, samples.index, samples.features)

    def correct(
        self,
        X: Any,
        *,
        study: Any = None,
        covariates: Any = None,
        remove: str | Sequence[str] = (),
        keep_specific: bool = True,
        keep_noise: bool = False,
    ) -> pd.DataFrame:
        """`X` without the study's effects, nor those of the covariates named in `remove`.

        Each study is moved to the overall mean and the usual unit, and has its noise rescaled to
        the pooled variance (unless `keep_noise`). Its own factors may well be biology, and stay
        unless `keep_specific` is False. A removed covariate is set to its training mean. Missing
        values stay missing, stray ones become so, and censored ones are filled in. Columns that the
        model does not cover stay as they are. Counts and intensities come back as `normalise` gives
        them.
        """
        given = self._read_as_given(X, study, covariates)
        samples = self.assays_.normalised(given)[0]
        names = [remove] if isinstance(remove, str) else list(() if remove is None else remove)
        result = prediction.correct(self, samples, names, keep_specific, keep_noise)
        result[np.isnan(given.values)] = np.nan
        return pd.DataFrame(result, samples.index, samples.features, copy=False)

    def study_loadings(self, study: Any = None) -> pd.DataFrame:
        """The shared loadings as one study has them: with its departures, times its strengths."""
        loadings = self._gaussian(study).loadings[: self.n_factors_].T
        return pd.DataFrame(loadings, self.loadings_.index, self.loadings_.columns)

    def _gaussian(self, study: Any) -> StudyGaussian:
        check_is_fitted(self)
        study = prediction.only_study(self) if study is None else study
        gaussian = prediction.study_gaussian(self, study)
        if gaussian is None:
            raise InputError(f"There is no study {study!r} among {name_some(self.studies_)}.")
        return gaussian

    def covariance(self, study: Any = None) -> pd.DataFrame:
        """A study's covariance given the covariates, features x features."""
        gaussian = self._gaussian(study)
        matrix = gaussian.loadings.T @ gaussian.loadings
        matrix[np.diag_indices_from(matrix)] += gaussian.noise
        return pd.DataFrame(matrix, self.loadings_.index, self.loadings_.index, copy=False)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that `transform` returns."""
        check_is_fitted(self)
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise InputError("input_features should have length equal to n_features_in_.")
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise InputError("input_features is not equal to feature_names_in_.")
        return self.loadings_.columns.to_numpy(dtype=object)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one HDF5 file. It holds the training samples' names and scores."""
        check_is_fitted(self)
        storage.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Open a model written by `save`."""
        return storage.load(cls, path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []
        return tags


def _is_bartlett(method: str) -> bool:
    check_choice("method", method, ("regression", "bartlett"))
    return method == "bartlett"


def _question_labels(y: Any) -> None:
    """Refuse labels given as y. scikit-learn's own tools pass bare numbers, so those only warn."""
    if isinstance(y, pd.Series | pd.DataFrame) or isinstance(np.asarray(y).flat[0], str):
        raise InputError(
            "fit does not use y, but was given labels there. Pass the studies as "
            "fit(X, study=labels), or leave y out if the samples are all of one study."
        )
    warnings.warn(_LABELS_AS_Y, stacklevel=3)


def read_for_model(
    model: FactorRegression,
    tables: Any,
    *,
    study: str | None = None,
    as_study: str | None = None,
    log: bool | None = None,
    **options: Any,
) -> StudyData:
    """Read the model's features and covariates, with the study column and log that it saved.

    `as_study` puts every sample in one study. Other options are those of `read_studies`.
    """
    saved = model.metadata_
    # A model that was fitted without a study column looks for none in new tables.
    must_find = "study_column" not in saved and len(model.studies_) > 1
    column: Any = study or saved.get("study_column") or (None if must_find else False)
    # These decide what the values mean. The other options belong to a file.
    for name in ("values", "missing", "duplicates"):
        if options.get(name) is None:
            options[name] = saved.get(name)
    levels = model.design_.levels
    data = read_studies(
        tables,
        study=column if as_study is None else False,
        covariates=list(levels),
        categorical=[name for name, known in levels.items() if known],
        features=model.features_,
        log=(logs := saved.get("log", False) if log is None else log),
        limits=_limits_as_typed(model, logs),
        **options,
    )
    if data.covariates is not None:
        data.covariates.columns = list(levels)
    if as_study is not None:
        data.study = pd.Series(as_study, data.X.index, name="study")
    elif data.study is None:
        if must_find:
            raise InputError(
                f"The model knows the studies {name_some(model.studies_)}. Say which applies, with "
                "--study COLUMN or --as-study NAME."
            )
        only = pd.Series(model.studies_[0], data.X.index, name="study")
        data.study = data.source if len(model.studies_) > 1 else only
    known = {label_text(label) for label in model.studies_}
    if new := [label for label in data.study.unique() if label_text(label) not in known]:
        data.warnings.append(
            f"The model has not seen the study {name_some(new)} (it knows "
            f"{name_some(model.studies_)}), so its means and noise were estimated from these "
            "samples. If they belong to a known study, say which with --as-study."
        )
    if len(absent := model.loadings_.index.map(str).difference(data.X.columns)):
        data.warnings.append(f"Features of the model that count as missing: {name_some(absent)}.")
    return data


def _limits_as_typed(model: FactorRegression, logs: bool) -> pd.Series | None:
    """The model's declared limits, in the units of a table that the reader `logs` or not."""
    limits = model.detection_limits_
    limits = limits[model.assays_.declared[model.features_.get_indexer(limits.index)]]
    if limits.empty:
        return None
    is_scaled = np.array([scale is not None for scale in model.assays_.scales])[model.assays_.codes]
    limits = limits.mask(
        is_scaled[model.features_.get_indexer(limits.index)], np.expm1(limits.clip(upper=700))
    )
    return (np.expm1(limits) if logs else limits).rename(index=str)
