import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import BayesianRidge

from factorloom.studies import outcomes as models


@pytest.mark.parametrize("kind", ["linear", "logistic", "cox"])
def test_coefficients_and_errors_agree_with_statsmodels(kind):
    rng = np.random.default_rng(0)
    design, strata = rng.normal(size=(200, 3)), rng.integers(3, size=200)
    signal = design @ [0.8, -0.4, 0]
    y = signal + rng.logistic(size=200)
    event = (y > 0).astype(float)
    time = np.ceil(5 * rng.exponential(np.exp(strata - signal)))  # many ties
    ours, theirs = {
        "linear": (models.linear(design, y), sm.OLS(y, design)),
        "logistic": (
            models.logistic(design, event),
            sm.GLM(event, design, sm.families.Binomial()),
        ),
        "cox": (
            models.cox(design, time, event, strata),
            sm.PHReg(time, design, event, strata=strata, ties="efron"),
        ),
    }[kind]
    beta, covariance = models.maximise(ours, np.zeros(3))
    np.testing.assert_allclose(beta, theirs.fit().params, atol=1e-5)
    np.testing.assert_allclose(np.sqrt(covariance.diagonal()), theirs.fit().bse, rtol=1e-4)


def test_a_separated_outcome_has_finite_coefficients():
    x = np.linspace(-2, 2, 40)[:, None]
    for likelihood in (
        models.logistic(x, (x[:, 0] > 0).astype(float)),
        models.cox(x, 3 - x[:, 0], np.ones(40), np.zeros(40)),
    ):
        beta, _ = models.maximise(likelihood, np.full(1, models.WEAK_PENALTY))
        assert 3 < beta[0] < 50


def test_ridge_penalty_is_that_of_bayesian_ridge():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(400, 40))
    y = design @ rng.normal(0, 0.05, 40) + rng.normal(size=400)
    beta = models.shrunken(models.linear(design, y), np.ones(40, bool))
    wanted = BayesianRidge(fit_intercept=False).fit(design, y).coef_
    np.testing.assert_allclose(beta, wanted, atol=0.004)


@given(st.lists(st.tuples(*[st.integers(0, top) for top in (8, 5, 1, 2)]), min_size=1, max_size=40))
def test_concordance_agrees_with_counting_pairs(rows):
    credit = [
        (risk > other_risk) + (risk == other_risk) / 2
        for risk, time, event, stratum in rows
        for other_risk, other_time, other_event, other_stratum in rows
        if event and stratum == other_stratum and (time, 0) < (other_time, 1 - other_event)
    ]
    found = models.concordance(*np.array(rows).T)
    np.testing.assert_allclose(found, np.mean(credit) if credit else np.nan)
