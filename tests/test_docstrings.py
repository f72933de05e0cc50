import doctest
import inspect

import pytest

import factorloom as fl

NAMES = [name for name in fl.__all__ if name != "InputError"]
NEEDS = {
    "annotate_cells": "anndata",
    "annotate_spatialdata": "spatialdata",
    "annotate_studies": "anndata",
    "cells_to_anndata": "anndata",
}


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_described_and_examples_run(name, tmp_path, monkeypatch):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    public = getattr(fl, name)
    described = inspect.getdoc(public).partition("Parameters\n---")[2]
    assert [each for each in inspect.signature(public).parameters if each not in described] == []
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(public, globs={}):
        runner.run(docstring)
    assert runner.tries > 0
    assert runner.failures == 0
