"""The study model, with default settings, beside limma, SVA, ComBat, MOFA+ and Harmony.

python benchmarks/studies_peers.py [tests] [correction] [unbalanced] [gaps] [transfer]

The first three need Rscript with limma, edgeR and sva. mofapy2 and harmonypy are sought in the
interpreter that PEER_PYTHON names, or else in this one. Times are CPU seconds of the computing
alone, and a ratio is ours over the peer's.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import time_and_memory
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from studies_omics import DRAWS, contrast_kept, read
from studies_tests import planted

import factorloom as fl

PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
NOT_INSTALLED = 77  # the exit status of a program that lacks a package
# RPS4Y1, EIF1AY, DDX3Y, KDM5D, USP9Y, UTY, ZFY and NLGN4Y
Y_GENES = [f"ENSG{n:011}" for n in (129824, 198692, 67048, 12817, 114374, 183878, 67646, 165246)]

# A program defines compute(X, study, group). Each file holds one case, and gets the seconds and the
# result in its place. In R, X has its features in rows.
IN_R = """
for (name in c({packages})) if (!require(name, character.only = TRUE)) quit(status = {absent})
{program}
for (path in commandArgs(TRUE)) {{
  numbers <- readBin(path, "double", file.size(path) / 8)
  case <- matrix(numbers[-1], numbers[1])
  X <- case[-(1:2), ]
  seconds <- system.time(result <- compute(X, factor(case[1, ]), case[2, ]))
  writeBin(c(sum(seconds[1:2]), result), path)
}}
"""
IN_PYTHON = """
import importlib.util, sys, time
if not all(map(importlib.util.find_spec, [{packages}])):
    sys.exit({absent})
import numpy as np
{program}
for path in sys.argv[1:]:
    numbers = np.fromfile(path)
    case = numbers[1:].reshape(-1, int(numbers[0]))
    start = time.process_time()
    result = compute(case[:, 2:], case[:, 0], case[:, 1])
    np.append(time.process_time() - start, result).tofile(path)
"""
VOOM = """
compute <- function(X, study, group) {
  null <- if (nlevels(study) > 1) model.matrix(~study) else matrix(1, ncol(X))
  design <- cbind(group, null)
  kept <- filterByExpr(X, design)
  counts <- calcNormFactors(DGEList(X[kept, ]))
  logged <- voom(counts, design)
  if (%s) {
    set.seed(0)
    surrogates <- sva(logged$E, design, null)
    if (surrogates$n.sv > 0) logged <- voom(counts, cbind(design, surrogates$sv))
  }
  replace(rep(1, nrow(X)), kept, p.adjust(eBayes(lmFit(logged))$p.value[, 1], "BH"))
}
"""
COMBAT = """
compute <- function(X, study, group) ComBat(X, study, if (var(group) > 0) model.matrix(~group))
"""
MOFA = """
from mofapy2.run.entry_point import entry_point
def compute(X, study, group):
    means, mofa = np.nanmean(X, axis=0), entry_point()
    mofa.set_data_matrix([[X]], likelihoods=["gaussian"])
    mofa.set_model_options(factors=30)
    mofa.set_train_options(seed=1, quiet=True)
    mofa.build()
    mofa.run()
    nodes = mofa.model.nodes
    return means + nodes["Z"].getExpectation() @ nodes["W"].getExpectation()[0].T
"""
IMPUTE = """
from factorloom import FactorRegression
def compute(X, study, group):
    return FactorRegression().fit(X).impute(X).to_numpy()
"""
HARMONY = """
import harmonypy, pandas
from sklearn.decomposition import PCA
def compute(X, study, group):
    components = PCA(%d, svd_solver="full").fit_transform(X)
    facts = pandas.DataFrame({"study": study.astype(str)})
    scores = np.asarray(harmonypy.run_harmony(components, facts, "study", verbose=False).Z_corr)
    return scores if len(scores) == len(X) else scores.T
"""


class Absent(Exception):
    """A peer that is not installed."""


def elsewhere(interpreter, packages, program, cases):
    """Seconds and the flat result for each case of (X, study, group), from another process."""
    frame = IN_R if interpreter == "Rscript" else IN_PYTHON
    text = frame.format(packages=repr(packages)[1:-1], program=program, absent=NOT_INSTALLED)
    with tempfile.TemporaryDirectory() as folder:
        script, *paths = (Path(folder, str(number)) for number in range(len(cases) + 1))
        script.write_text(text)
        for path, (X, *labels) in zip(paths, cases, strict=True):
            case = np.column_stack([*(codes(each, len(X)) for each in labels), X])
            np.append(case.shape[1], case).astype(float).tofile(path)
        try:
            done = subprocess.run([interpreter, script, *paths], capture_output=True, text=True)
        except FileNotFoundError:
            raise Absent(f"there is no {interpreter}") from None
        if done.returncode == NOT_INSTALLED:
            raise Absent(f"{interpreter} needs {', '.join(packages)}")
        if done.returncode:
            sys.exit(done.stderr)
        return [(numbers[0], numbers[1:]) for numbers in map(np.fromfile, paths)]


def codes(labels, n_samples):
    return np.zeros(n_samples) if labels is None else np.unique(labels, return_inverse=True)[1]


def here(compute, cases):
    """As `elsewhere`, for a function of ours."""
    found = []
    for case in cases:
        start = time.process_time()
        result = compute(*case)
        found.append((time.process_time() - start, np.asarray(result).ravel()))
    return found


def compare(title, sides, judge):
    """Print each side's time and accuracy. A side gives its seconds and a result; ours is first."""
    print(title)
    ours = None
    for name, side in sides.items():
        try:
            seconds, result = side()
        except Absent as reason:
            print(f"  {name}: skipped, as {reason}")
            continue
        ratio = "" if ours is None else f", ratio {ours / seconds:.2f}"
        ours = seconds if ours is None else ours
        print(f"  {name}: {seconds:.3g} s{ratio}; {judge(result)}", flush=True)


def in_all(found):
    seconds, results = zip(*found, strict=True)
    return sum(seconds), results


def fastest(found):
    return min(found, key=lambda run: run[0])


def q_values(X, study, group):
    X = pd.DataFrame(X)
    effects = fl.FactorRegression().fit(X, study=study, covariates=group).covariate_effects_
    return effects.set_index("feature")["q_value"].reindex(X.columns, fill_value=1)


def corrected(X, study, group):
    given = {"study": study, "covariates": group}
    return fl.FactorRegression().fit(X, **given).correct(X, **given)


def combat(cases):
    return elsewhere("Rscript", ["sva"], COMBAT, cases)


def log_proportions(counts):
    """Of the genes with a mean above 2."""
    shares = (counts + 0.5).div(counts.sum(axis=1), axis=0)
    return np.log(shares.loc[:, counts.mean() > 2])


def tests():
    def sides(cases):
        def voom(packages):
            program = VOOM % str("sva" in packages).upper()
            return in_all(elsewhere("Rscript", packages, program, cases))

        return {
            "factorloom": lambda: in_all(here(q_values, cases)),
            "voom, limma and SVA": lambda: voom(["limma", "edgeR", "sva"]),
            "voom and limma": lambda: voom(["limma", "edgeR"]),
        }

    def sex_genes(results):
        called, on_y = results[0] < 0.05, X.columns.isin(Y_GENES)
        return f"{called.sum()} genes called, with {called[on_y].sum()} of {on_y.sum()} on Y"

    def power_and_fdr(results):
        called = np.array(results) < 0.05
        false = called[:, ~changed].sum(axis=1) / called.sum(axis=1).clip(1)
        return f"power {called[:, changed].mean():.0%}, FDR {false.mean():.3f}"

    X, sheet = read("lcl")
    compare("lcl whole, testing sex", sides([(X, sheet["study"], sheet["sex"])]), sex_genes)
    donors = X[sheet["study"] == "pickrell"].to_numpy(int)
    draws = [planted(donors, 20, 1.4, np.random.default_rng(seed)) for seed in range(DRAWS)]
    cases, changed = [(counts, None, group) for counts, group, _ in draws], draws[0][2]
    compare(f"20 against 20, 1.4-fold, {DRAWS} draws", sides(cases), power_and_fdr)


def correction():
    def contrast(X, sheet, after):
        kept = (
            contrast_kept(X.loc[rows.index], after.loc[rows.index], rows.celltype == "Fibroblast")
            for _, rows in sheet.groupby("study")
        )
        return "fibroblasts' contrast kept " + ", ".join(f"{share:.0%}" for share in kept)

    def people(X, sheet, after):
        alike = np.corrcoef(after - after.mean())
        alike[np.equal.outer(*[sheet["study"].to_numpy()] * 2)] = -1
        person, twice = sheet["individual"].to_numpy(), sheet["individual"].duplicated(keep=False)
        found = (person[alike.argmax(axis=1)] == person)[twice]
        return f"{found.sum()} of {len(found)} are nearest to the same person in another study"

    def judge(X, sheet, biology, result):
        after = pd.DataFrame(result.reshape(X.shape), X.index, X.columns)
        between = after.groupby(sheet["study"]).transform("mean").var().sum() / after.var().sum()
        return f"{between:.1%} of the variance is between studies; {biology(X, sheet, after)}"

    for name, biology, repeats in (("stemcells", contrast, 5), ("lcl", people, 2)):
        X, sheet = read(name)
        X = log_proportions(X) if name == "lcl" else X
        cases = [(X, sheet["study"], None)] * repeats
        sides = {
            "factorloom": lambda cases=cases: fastest(here(corrected, cases)),
            "ComBat": lambda cases=cases: fastest(combat(cases)),
        }
        compare(f"{name}, {X.shape}: fit and correct", sides, partial(judge, X, sheet, biology))


def unbalanced_draw(seed, shift, sizes=(27, 3, 3, 27), n_factors=0, scale=1):
    """Null data. `sizes` are those of the two groups in one batch after the other."""
    random = np.random.default_rng(seed)
    batch, group = np.divmod(np.repeat(np.arange(len(sizes)), sizes), 2)
    X = random.normal(size=(len(batch), 1000)) * scale ** batch[:, None]
    shifts = np.vstack([np.zeros(1000), random.normal(0, shift, (batch.max(), 1000))])
    X += random.normal(size=(len(batch), n_factors)) @ random.normal(0, 0.7, (n_factors, 1000))
    return X + shifts[batch], batch, group


def false_calls(table, group):
    p_values = stats.ttest_ind(table[group == 0], table[group == 1]).pvalue
    return (stats.false_discovery_control(p_values) < 0.05).sum()


def unbalanced():
    designs = {
        "two batches": {},
        "hidden factors": {"n_factors": 3},
        "twice the scale": {"scale": 2},
        "three batches": {"sizes": (18, 2, 10, 10, 2, 18)},
    }
    rows = pd.MultiIndex.from_product([designs, (0, 0.5, 2), range(DRAWS)])
    draws = [unbalanced_draw(seed, shift, **designs[name]) for name, shift, seed in rows]

    def judge(results):
        calls = [
            false_calls(result.reshape(X.shape), group)
            for (X, _, group), result in zip(draws, results, strict=True)
        ]
        means = pd.Series(calls, rows).groupby(level=[0, 1]).mean().unstack()
        return f"mean false calls of 1,000, by the batches' shift\n{means.loc[list(designs)]}"

    for told, cases in (("with", draws), ("without", [(X, batch, None) for X, batch, _ in draws])):
        sides = {
            "factorloom": lambda cases=cases: in_all(here(corrected, cases)),
            "ComBat": lambda cases=cases: in_all(combat(cases)),
        }
        compare(f"t tests on unbalanced batches, corrected {told} the covariate", sides, judge)


def gaps():
    truth = log_proportions(read("lcl")[0][:129]).to_numpy()
    hidden = np.random.default_rng(0).random(truth.shape) < 0.1
    cases = [(np.where(hidden, np.nan, truth), None, None)]

    def side(*how):
        """Each has a process of its own, all of whose memory counts."""
        found = []
        _, megabytes = time_and_memory(lambda: found.extend(elsewhere(*how, cases)))
        return found[0][0], (found[0][1], megabytes)

    def judge(result):
        errors = (result[0].reshape(truth.shape) - truth)[hidden]
        return f"peak {result[1] / 1000:.2f} GB; imputation RMSE {np.sqrt(np.mean(errors**2)):.4f}"

    sides = {
        "factorloom": lambda: side(sys.executable, ["factorloom"], IMPUTE),
        "MOFA+ with 30 factors": lambda: side(PEER_PYTHON, ["mofapy2"], MOFA),
    }
    compare(f"lcl, {truth.shape}, a tenth hidden", sides, judge)


def transfer():
    X, sheet = read("stemcells")
    cases = [(X, sheet["study"], None)] * 3

    def scores(X, study, group):
        return fl.FactorRegression().fit(X, study=study).scores_

    def judge(result):
        """hESC and hiPSC are hard to tell apart, so much depends on the classifier."""
        found, truth = result.reshape(len(X), -1), sheet["celltype"].to_numpy()
        text = f"{found.shape[1]} dimensions"
        for name, classifier in classifiers.items() if found.size else ():
            guesses = cross_val_predict(
                classifier, found, truth, groups=sheet["study"], cv=LeaveOneGroupOut()
            )
            coarse = np.mean((guesses == "Fibroblast") == (truth == "Fibroblast"))
            text += f"; {name} {np.mean(guesses == truth):.2f} (fibroblast or not {coarse:.2f})"
        return text

    classifiers = {"logistic": LogisticRegression(), "5 neighbours": KNeighborsClassifier()}
    sides = {"factorloom": lambda: fastest(here(scores, cases))}
    for n in (10, 20):
        sides[f"Harmony on {n} components"] = lambda n=n: fastest(
            elsewhere(PEER_PYTHON, ["harmonypy"], HARMONY % n, cases)
        )
    compare("stemcells: cell type in a left-out study", sides, judge)


if __name__ == "__main__":
    for part in (tests, correction, unbalanced, gaps, transfer):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
