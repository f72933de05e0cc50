"""The FactorRegression estimator: its settings, and the calls that users make.

A fit takes a table through `Samples` (checked), `Training` (scaled and screened), `Fitted` (the
engine's solution) and `Results` (labelled), and then tests the covariates with `effect_tables`.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from factorloom.errors import InputError, name_some
from factorloom.parallel import limit_blas
from factorloom.studies import notes, prediction, storage
from factorloom.studies.design import Design, Labels, Table, looks_like_labels, subject_codes
from factorloom.studies.diagnostics import ALL_ONE_SAMPLE, Diagnostics
from factorloom.studies.effects import Observations, effect_tables, read_contrasts
from factorloom.studies.engine.priors import SPIKE_VARIANCE
from factorloom.studies.fitted import Fitted
from factorloom.studies.gaussian import StudyGaussian
from factorloom.studies.results import Results
from factorloom.studies.samples import Assays, ByFeature, Samples
from factorloom.studies.settings import FitSettings, Rank, check_choice
from factorloom.studies.training import Training

# BLAS gets threads only for a table with more values and features than these. On smaller products,
# threads that share a busy machine are slower than one.
LARGE_TABLE, WIDE_TABLE = 5e6, 500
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
        Values at or under a limit are left-censored. Unless it is None, so are zeros, or another
        marker such as 1, that stand apart from the other values.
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
        A fit stops when three EM steps gain less than this for each parameter.
    loading_tol : float
        "map" under a spike-and-slab prior stops instead, as the authors' code does, when no
        standardised loading moves by this much in a pass.
    max_iter : int
        The most EM steps for one set of columns.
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
    perturbations_ : {study: DataFrame}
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
        Values of covariates that lie far from all others. Scores and corrections use the mean.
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
    >>> import factorloom as fl
    >>> data = fl.simulate_studies(n_factors=3, n_specific=1)
    >>> model = fl.FactorRegression().fit(data.X, study=data.study, covariates=data.covariates)
    >>> model.loadings_.shape
    (200, 3)
    >>> model.n_specific_
    {'study_1': 1, 'study_2': 1, 'study_3': 1}
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__transform: ClassVar = _ROUTED
    __metadata_request__score: ClassVar = _ROUTED

    def __init__(
        self,
        n_factors: Rank = "auto",
        n_specific: Rank | Mapping[Hashable, Rank] = "auto",
        *,
        prior: str = "nonlocal",
        likelihood: str = "auto",
        inference: str = "variational",
        reference: Mapping[str, Hashable] | None = None,
        contrasts: Sequence[str] = (),
        interactions: Sequence[str] = (),
        views: ByFeature | None = None,
        detection_limits: ByFeature | None = "auto",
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
        random_state: int | np.random.RandomState | None = 0,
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
        X: Table,
        y: ArrayLike | None = None,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
        subject: Labels | None = None,
    ) -> Self:
        """Fit the model, and test the covariates.

        Labels and covariates in pandas objects are matched to a DataFrame by their index.

        Parameters
        ----------
        X : DataFrame or array, samples x features
            NaN marks a missing value.
        y : ignored
            It is there for scikit-learn's pipelines. Labels given here with no `study` are refused.
        study : a label for each sample, optional
            By default all samples are of one study.
        covariates : DataFrame or array, samples x covariates, optional
            Numbers, booleans, dates or text.
        subject : a label for each sample, optional
            The person or animal, where some have several samples. Only the tests use it.

        Returns
        -------
        self

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=1)
        >>> model = fl.FactorRegression().fit(data.X, study=data.study, covariates=data.covariates)
        >>> model.covariate_effects_[["feature", "effect", "q_value"]].shape
        (30, 3)
        """
        samples = Samples.read(X, study, covariates, least=3)
        if study is None and y is not None and looks_like_labels(y):
            _question_labels(y)
        self._fit(samples, subject_codes(subject, samples.index, by_label=samples.labelled))
        suspicions = notes.input_notes(samples, self.assays_)
        self.notes_[:0] = suspicions
        for note in suspicions:
            warnings.warn(note, stacklevel=2)
        if not self.converged_:
            warnings.warn(f"{self.notes_[-1]} Raise max_iter.", ConvergenceWarning, stacklevel=2)
        return self

    def _fit(self, samples: Samples, subjects: np.ndarray | None, tests: bool = True) -> Self:
        """Set the results. Cross-validation goes without the `tests` of the covariates."""
        settings = FitSettings.of(self.get_params())
        self.assays_ = Assays.learn(samples, self.views, self.likelihood, settings.detection_limits)
        self.rescales_ = settings.is_variational
        self.is_robust_ = settings.screens_outliers
        self.metadata_ = {}
        design = Design.learn(samples.covariates, self.reference, self.interactions)
        contrasts = read_contrasts(self.contrasts if tests else (), design)
        is_large = samples.values.size > LARGE_TABLE and len(samples.features) > WIDE_TABLE
        with nullcontext() if is_large else limit_blas():
            training = Training.of(samples, self.assays_, design, settings.screens_outliers)
            fitted, diagnostics = self._fit_factors(training, settings)
            if tests:
                tables = effect_tables(
                    _observations(fitted, diagnostics, subjects), self.coef_.index, contrasts,
                    plain=not settings.is_variational, estimates=self.coef_.to_numpy(),
                )  # fmt: skip
                self.covariate_effects_ = tables.effects
                self.covariate_tests_ = tables.tests
                self.test_notes_ = tables.notes
        return self

    def _fit_factors(self, training: Training, settings: FitSettings) -> tuple[Fitted, Diagnostics]:
        """Run the engine, and label its solution."""
        samples = training.samples
        bounds = partial(settings.rank_bounds, studies=list(samples.groups), assays=self.assays_)
        seed = check_random_state(self.random_state).randint(2**31)
        fitted = Fitted.of(training, bounds, settings.engine, seed, settings.screens_outliers)
        diagnostics = Diagnostics.of(fitted)
        # Where their number is free, a column that one sample carries counts as noise. One that no
        # other sample has a part in is dropped.
        is_free = bounds(fitted.data).free & settings.screens_outliers
        lone = is_free[fitted.solution.columns.owner + 1] & (diagnostics.carrier >= 0)
        carriers = samples.index[np.unique(diagnostics.carrier[lone])]
        dropped = lone & (diagnostics.carried > ALL_ONE_SAMPLE)
        if dropped.any():
            fitted, lone = fitted.take(np.flatnonzero(~dropped)), lone[~dropped]
            diagnostics = Diagnostics.of(fitted)
        self._label(fitted, diagnostics, lone)
        self.notes_ = notes.fit_notes(self, fitted, carriers)
        return fitted, diagnostics

    def fit_transform(
        self,
        X: Table,
        y: ArrayLike | None = None,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
        subject: Labels | None = None,
    ) -> pd.DataFrame:
        """Fit, and return the training samples' scores on the shared factors.

        Parameters
        ----------
        X, y, study, covariates, subject
            As for `fit`. A pipeline passes its classes as `y`, so labels there only add a note.

        Returns
        -------
        DataFrame, samples x shared factors

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> fl.FactorRegression(2).fit_transform(data.X, study=data.study).shape
        (80, 2)
        """
        self.fit(X, study=study, covariates=covariates, subject=subject)
        if study is None and y is not None and looks_like_labels(y):
            self.notes_.append(_LABELS_AS_Y)
        return self.scores_.copy()

    def transform(
        self,
        X: Table,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
        method: str = "regression",
    ) -> pd.DataFrame:
        """Scores on the shared factors.

        Parameters
        ----------
        X : DataFrame or array, samples x features
            On the scale that `fit` was given. Features are matched by name, and an absent one is
            missing.
        study : a label for each sample, or one for all, optional
            A study that the fit did not see has its mean and noise estimated from its rows in `X`.
        covariates : DataFrame or array, samples x covariates, optional
            Those that the model was fitted with.
        method : {"regression", "bartlett"}
            Posterior means, or unbiased estimates.

        Returns
        -------
        DataFrame, samples x shared factors

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.transform(data.X[:5], study="study_1").shape
        (5, 2)
        """
        return prediction.scores(self, self._read(X, study, covariates), _is_bartlett(method))

    def specific_scores(
        self,
        X: Table,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
        method: str = "regression",
    ) -> dict[Hashable, pd.DataFrame]:
        """Scores on each study's own factors.

        Parameters
        ----------
        X, study, covariates, method
            As for `transform`.

        Returns
        -------
        {study: DataFrame, its samples x its own factors}

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.specific_scores(data.X, study=data.study)["study_2"].shape
        (40, 1)
        """
        samples = self._read(X, study, covariates)
        return prediction.specific_scores(self, samples, _is_bartlett(method))

    def score_samples(
        self, X: Table, *, study: Labels | None = None, covariates: Table | None = None
    ) -> pd.Series:
        """The log-likelihood of each row's observed values, in the table's units.

        Parameters
        ----------
        X, study, covariates
            As for `transform`.

        Returns
        -------
        Series by sample

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> spoiled = data.X.copy()
        >>> spoiled.loc["sample_7"] *= -3
        >>> model.score_samples(spoiled, study=data.study).idxmin()
        'sample_7'
        """
        return prediction.log_likelihoods(self, self._read(X, study, covariates))

    def score(
        self,
        X: Table,
        y: ArrayLike | None = None,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
    ) -> float:
        """The mean log-likelihood of the rows.

        Parameters
        ----------
        X, study, covariates
            As for `transform`.
        y : ignored

        Returns
        -------
        float

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> no_factors = fl.FactorRegression(0, 0).fit(data.X, study=data.study)
        >>> model.score(data.X, study=data.study) > no_factors.score(data.X, study=data.study)
        True
        """
        return float(self.score_samples(X, study=study, covariates=covariates).mean())

    def _score_plausible(self, X: Table, *, study: Labels, covariates: Table) -> pd.Series:
        """Each row's log-likelihood without its stray values."""
        return prediction.log_likelihoods(self, self._read(X, study, covariates), is_robust=True)

    def impute(
        self, X: Table, *, study: Labels | None = None, covariates: Table | None = None
    ) -> pd.DataFrame:
        """`X` with each missing or censored value replaced by its expectation, given its row.

        Parameters
        ----------
        X, study, covariates
            As for `transform`.

        Returns
        -------
        DataFrame, samples x features
            On the scale of `X`.

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> gaps = data.X.assign(feature_1=float("nan"))
        >>> int(model.impute(gaps, study=data.study).isna().sum().sum())
        0
        """
        samples = self._read_as_given(X, study, covariates)
        result = prediction.impute(self, samples)
        return pd.DataFrame(result, samples.index, samples.features, copy=False)

    def normalise(self, X: Table) -> pd.DataFrame:
        """`X` on the scale of the results: counts as log(1 + count / size factor).

        Parameters
        ----------
        X : DataFrame or array, samples x features
            On the scale that `fit` was given.

        Returns
        -------
        DataFrame, samples x features

        Examples
        --------
        >>> import factorloom as fl
        >>> counts = (10 * 2 ** fl.simulate_studies((30,), 120).X).round()
        >>> model = fl.FactorRegression(1).fit(counts)
        >>> model.likelihood_
        'counts'
        >>> model.normalise(counts[:2]).shape
        (2, 120)
        """
        check_is_fitted(self)
        samples = Samples.read(X, None, None, least=1)
        self.assays_.check_scale(samples)
        samples = self.assays_.normalised(samples)[0]
        return pd.DataFrame(samples.values, samples.index, samples.features)

    def correct(
        self,
        X: Table,
        *,
        study: Labels | None = None,
        covariates: Table | None = None,
        remove: str | Sequence[str] = (),
        keep_specific: bool = True,
        keep_noise: bool = False,
    ) -> pd.DataFrame:
        """`X` without the study's effects, nor those of the covariates named in `remove`.

        Each study is moved to the overall mean and the usual unit. Missing values stay missing,
        stray ones become so, and censored ones are filled in. Columns that the model does not cover
        stay as they are.

        Parameters
        ----------
        X, study, covariates
            As for `transform`.
        remove : str or list of str
            Covariates that are set to their training mean.
        keep_specific : bool
            Whether each study's own factors stay. They may well be biology.
        keep_noise : bool
            Whether each study keeps its noise level. By default that becomes the pooled one.

        Returns
        -------
        DataFrame, samples x features
            On the scale that `normalise` gives.

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> corrected = model.correct(data.X, study=data.study)
        >>> before, after = (x.groupby(data.study).mean().std().mean() for x in (data.X, corrected))
        >>> bool(after < before / 5)
        True
        """
        given = self._read_as_given(X, study, covariates)
        samples = self.assays_.normalised(given)[0]
        names = [remove] if isinstance(remove, str) else list(() if remove is None else remove)
        result = prediction.correct(self, samples, names, keep_specific, keep_noise)
        result[np.isnan(given.values)] = np.nan
        return pd.DataFrame(result, samples.index, samples.features, copy=False)

    def study_loadings(self, study: Hashable = None) -> pd.DataFrame:
        """The shared loadings as one study has them: with its perturbations, times its strengths.

        Parameters
        ----------
        study : label, optional
            It may be left out if the model has one study.

        Returns
        -------
        DataFrame, fitted features x shared factors

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.study_loadings("study_1").shape
        (30, 2)
        """
        loadings = self._gaussian(study).loadings[: self.n_factors_].T
        return pd.DataFrame(loadings, self.loadings_.index, self.loadings_.columns)

    def covariance(self, study: Hashable = None) -> pd.DataFrame:
        """A study's covariance given the covariates: of its factors, plus its noise.

        Parameters
        ----------
        study : label, optional
            It may be left out if the model has one study.

        Returns
        -------
        DataFrame, fitted features x fitted features

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.covariance("study_1").shape
        (30, 30)
        """
        gaussian = self._gaussian(study)
        matrix = gaussian.loadings.T @ gaussian.loadings
        matrix[np.diag_indices_from(matrix)] += gaussian.noise
        return pd.DataFrame(matrix, self.loadings_.index, self.loadings_.index, copy=False)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """The names of the columns that `transform` returns.

        Parameters
        ----------
        input_features : list of str, optional
            If given, they must be the features of the fit.

        Returns
        -------
        ndarray of str, one for each shared factor

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.get_feature_names_out().tolist()
        ['factor_1', 'factor_2']
        """
        check_is_fitted(self)
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise InputError("input_features should have length equal to n_features_in_.")
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise InputError("input_features is not equal to feature_names_in_.")
        return self.loadings_.columns.to_numpy(dtype=object)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one HDF5 file. It holds the training samples' names and scores.

        Parameters
        ----------
        path : str or path
            An earlier file there is replaced.

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.save("model.h5")
        """
        check_is_fitted(self)
        storage.save(self, self.get_params(), path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Open a model written by `save`.

        Parameters
        ----------
        path : str or path

        Returns
        -------
        FactorRegression

        Examples
        --------
        >>> import factorloom as fl
        >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
        >>> model = fl.FactorRegression(2, 1).fit(data.X, study=data.study)
        >>> model.save("model.h5")
        >>> fl.FactorRegression.load("model.h5").loadings_.equals(model.loadings_)
        True
        """
        return storage.load(cls, path)

    def _read(self, X: Table, study: Labels | None, covariates: Table | None) -> Samples:
        """New samples, on the scale of the results."""
        return self.assays_.normalised(self._read_as_given(X, study, covariates))[0]

    def _read_as_given(self, X: Table, study: Labels | None, covariates: Table | None) -> Samples:
        check_is_fitted(self)
        study = prediction.only_study(self) if study is None else study
        samples = Samples.read(X, study, covariates, least=1, names=list(self.design_.levels))
        self.assays_.check_scale(samples)
        return samples

    def _gaussian(self, study: Hashable) -> StudyGaussian:
        check_is_fitted(self)
        study = prediction.only_study(self) if study is None else study
        gaussian = prediction.study_gaussian(self, study)
        if gaussian is None:
            raise InputError(f"There is no study {study!r} among {name_some(self.studies_)}.")
        return gaussian

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []
        return tags


def _observations(
    fitted: Fitted, diagnostics: Diagnostics, subjects: np.ndarray | None
) -> Observations:
    """What the tests take: the fitted values in the usual unit, and every factor's scores."""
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
    has_all = (len(rows), len(training.kept)) == samples.values.shape
    is_whole = has_all and not len(training.strays[0])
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


def _is_bartlett(method: str) -> bool:
    check_choice("method", method, ("regression", "bartlett"))
    return method == "bartlett"


def _question_labels(y: ArrayLike) -> None:
    """Refuse labels given as y. scikit-learn's own tools pass bare numbers, so those only warn."""
    if isinstance(y, pd.Series | pd.DataFrame) or isinstance(np.asarray(y).flat[0], str):
        raise InputError(
            "fit does not use y, but was given labels there. Pass the studies as "
            "fit(X, study=labels), or leave y out if the samples are all of one study."
        )
    warnings.warn(_LABELS_AS_Y, stacklevel=3)
