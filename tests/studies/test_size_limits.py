import numpy as np
import pandas as pd
import pytest

import factorloom as fl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def X():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(804, 6))).add_prefix("gene_")


@pytest.mark.parametrize("value", [1e200, -1e200])
def test_a_value_too_large_to_square_is_named(X, value):
    X.loc[7, "gene_2"] = value
    with pytest.raises(fl.InputError, match=r"'gene_2' is -?1e\+200 in sample '7'"):
        fl.FactorRegression().fit(X)
    with pytest.raises(fl.InputError, match=r"'gene_2' .* '-?1e\+200' for sample '7'"):
        fl.FactorRegression().fit(X.drop(columns="gene_2"), covariates=X[["gene_2"]])


def test_single_precision_has_the_same_check(X):
    values = np.array(X, np.float32)
    fl.FactorRegression(0).fit(values)
    values[3, 1] = np.inf
    with pytest.raises(fl.InputError, match="'x1' is infinite in sample '3'"):
        fl.FactorRegression(0).fit(values)


def test_too_many_plates_get_advice_that_works(X):
    plates = pd.Series([f"plate_{row // 4}" for row in X.index], name="plate")
    with pytest.raises(fl.InputError, match=r"201 .* limit is 200.*study=.*subject="):
        fl.FactorRegression(1).fit(X, covariates=plates)
    assert len(fl.FactorRegression(1, n_specific=0).fit(X, study=plates).studies_) == 201
    assert fl.FactorRegression(1).fit(X, subject=plates).converged_
    assert fl.FactorRegression(1).fit(X[4:], covariates=plates[4:]).converged_
