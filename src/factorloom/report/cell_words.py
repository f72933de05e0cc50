"""A FISHFactor's results in plain sentences, for the terminal and the report."""

import pandas as pd

from factorloom.cells.differential.gene_tests import FDR
from factorloom.cells.estimator import FISHFactor
from factorloom.cells.fitted import anatomy
from factorloom.cells.fitted.anatomy import DEPTH_PATTERNS, PATTERNS
from factorloom.cells.fitted.final_pass import why_not_converged
from factorloom.cells.fitted.spillover import spillover_notes
from factorloom.report.style import count, label, shorten

_DESCRIPTIONS = PATTERNS | DEPTH_PATTERNS


def leading_genes(model: FISHFactor, factor: str, n_genes: int = anatomy.N_LEADING) -> pd.Index:
    weights = model.weights_.loc[seen_genes(model).index, factor]
    return anatomy.leading_genes(weights, model.weights_sd_[factor], n_genes)


def seen_genes(model: FISHFactor) -> pd.DataFrame:
    """The rows of `genes_` that have molecules in the fitted cells."""
    return model.genes_[model.genes_["molecules"] > 0]


def factor_name(model: FISHFactor, factor: str) -> str:
    """For a plot."""
    return f"{factor.replace('factor_', 'Factor ')}: {label(factor_words(model, factor), 40)}"


def factor_words(model: FISHFactor, factor: str) -> str:
    """Its pattern, with what sets it apart from other factors of that pattern."""
    row = model.factors_.loc[factor]
    difference = row.get("difference")  # which a model of format 1 lacks
    return f"{row['pattern']}, {shorten(difference, 24)}" if difference else row["pattern"]


def findings(model: FISHFactor) -> list[str]:
    if model.n_factors_ == 1:
        pattern = _DESCRIPTIONS[model.factors_["pattern"].iloc[0]]
        if model.rank_evidence_ is None:
            first = "One factor was asked for, which allows no gene-specific pattern."
        else:
            first = (
                "No pattern was found that sets a group of genes apart: a second factor "
                "did not predict held-out molecules clearly better."
            )
        return [first, f"Taken together, the molecules are {pattern}.", *_tested(model)]
    how = "as asked for" if model.rank_evidence_ is None else "chosen on held-out molecules"
    lines = [f"There are {model.n_factors_} factors, {how}."]
    spilled = model.factors_.index[model.factors_["spillover"].fillna(False)]
    for name, factor in model.factors_.iterrows():
        genes = _listed(leading_genes(model, name))
        description = _DESCRIPTIONS[factor["pattern"]]
        if factor.get("difference"):
            description += f"; of such factors, it is the one {shorten(factor['difference'], 40)}"
        lines.append(
            f"{name.replace('factor_', 'Factor ')} ({factor['share']:.0%} of molecules) is "
            f"{description}. Its leading genes: {genes}."
            + " It is at least partly spill-over from neighbouring cells."
            * (name in spilled)
        )
    sure = seen_genes(model)["well_determined"]
    lines.append(f"The weights of {sure.sum():,} of {len(sure):,} genes are well determined.")
    return lines + _tested(model)


def _tested(model: FISHFactor) -> list[str]:
    if "q_value" not in model.genes_:
        return []
    q_values = model.genes_["q_value"]
    called = model.genes_.loc[q_values < FDR, "p_value"]
    line = (
        f"Tested one by one, {len(called):,} of {count(q_values.count(), 'gene')} lie otherwise "
        f"than their cells' molecules as a whole, at a false discovery rate of {FDR}."
    )
    if len(called):
        line += f" The clearest: {_listed(called.nsmallest(5).index)}."
    if len(called) > 1 and model.n_factors_ == 1:
        line += " Fitted alone (--patterned), these genes may show factors."
    return [line]


def _listed(genes: pd.Index) -> str:
    return ", ".join(shorten(gene, 30) for gene in genes)


def cautions(model: FISHFactor) -> list[str]:
    """What could mislead a reader who saw only the findings."""
    return spillover_notes(model.factors_) + [how_it_was_fitted(model)] * (not model.converged_)


def what_was_read(model: FISHFactor) -> list[str]:
    cells = model.cells_
    n_genes, n_samples = len(seen_genes(model)), cells["sample"].nunique()
    lines = [
        f"Read {count(model.n_read_, 'molecule')} ({', '.join(model.formats_)}), and fitted "
        f"{cells['molecules'].sum():,} of them: {count(n_genes, 'gene')} in "
        f"{count(len(cells), 'cell')}{f' of {n_samples:,} samples' * (n_samples > 1)}, with a "
        f"median of {cells['molecules'].median():,.0f} molecules a cell."
    ]
    if model.dropped_:
        reasons = "; ".join(f"{number:,} {reason}" for reason, number in model.dropped_.items())
        lines.append(f"Molecules left out: {reasons}.")
    for reason, number in model.skipped_cells_.value_counts().items():
        lines.append(f"Skipped {count(number, 'cell')}: {reason}.")
    return lines + [note for note in model.notes_ if note not in cautions(model)]


def how_it_was_fitted(model: FISHFactor) -> str:
    if model.converged_:
        return f"The weights converged in {count(model.n_iter_, 'round')}."
    return why_not_converged(model.n_iter_, model.max_iter)
