"""A FISHFactor's results in plain sentences, for the terminal and the report."""

import pandas as pd

from factorloom.cells.differential.gene_tests import FDR, one_gene_a_cell
from factorloom.cells.estimator import FISHFactor
from factorloom.cells.fitted import anatomy
from factorloom.cells.fitted.anatomy import DEPTH_PATTERNS, PATTERNS
from factorloom.cells.fitted.final_pass import why_not_converged
from factorloom.cells.fitted.spillover import spillover_notes
from factorloom.report.style import count, label, shorten

MOST_GENES_TOLD = 5

_DESCRIPTIONS = PATTERNS | DEPTH_PATTERNS
_GENE_PATTERNS = {
    "foci": "lies in foci",
    "protrusion": "is enriched in the cells' tips and protrusions",
    "polar": "is polar: it gathers at one side of each cell",
    "top": "lies towards the top of the cell, where z is high",
    "bottom": "lies towards the bottom of the cell, where z is low",
}
# The zones of a gene's profile that a word is about.
_ZONES = {
    "perinuclear": ((2, 3), "around the nucleus"),
    "central": ((1, 2), "in the cell's middle"),
    "peripheral": ((5,), "near the cell's edge"),
}
_REFERENCES = {"others": "the other molecules of the same cells", "even": "an even spread"}
_NO_PATTERN = "No pattern was found that sets a group of genes apart"
_CANNOT_COMPARE = (
    "Most cells have molecules of only one gene. The fit has one factor, which each cell shapes to "
    "its own gene, so the weights say nothing of where genes lie."
)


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
        return [*_tested(model), *_one_factor(model)]
    how = "as asked for" if model.rank_evidence_ is None else "chosen on held-out molecules"
    lines = [f"There are {model.n_factors_} factors, {how}."]
    spilled = model.factors_.index[model.factors_["spillover"].fillna(False)]
    for name, factor in model.factors_.iterrows():
        genes = _listed(leading_genes(model, name))
        description = _DESCRIPTIONS[factor["pattern"]]
        if factor.get("difference"):
            description += f"; of such factors, it is the one {shorten(factor['difference'], 40)}"
        line = (
            f"{name.replace('factor_', 'Factor ')} ({factor['share']:.0%} of molecules) is "
            f"{description}. Its leading genes: {genes}."
        )
        if name in spilled:
            line += " It is at least partly spill-over from neighbouring cells."
        lines.append(line)
    sure = seen_genes(model)["well_determined"]
    lines.append(f"The weights of {sure.sum():,} of {len(sure):,} genes are well determined.")
    return lines + _tested(model)


def _one_factor(model: FISHFactor) -> list[str]:
    called = called_genes(model)
    if one_gene_a_cell(model.examples_):
        advice = "" if "q_value" in model.genes_ else " test_genes says where each gene lies."
        return [_CANNOT_COMPARE + advice]
    if model.rank_evidence_ is None:
        first = "One factor was asked for, so all genes have the same weights."
    else:
        first = "The fit has one factor" if len(called) else _NO_PATTERN
        first += ": a second factor did not predict held-out molecules clearly better."
    if len(called) > 1:
        first += " Fitted alone (--patterned), the genes with a pattern may show factors."
    pattern = _DESCRIPTIONS[model.factors_["pattern"].iloc[0]]
    return [first, f"Taken together, the molecules are {pattern}."]


def called_genes(model: FISHFactor) -> pd.DataFrame:
    """The rows of `genes_` that the test called, with the clearest first."""
    if "q_value" not in model.genes_:
        return model.genes_.iloc[:0]
    return model.genes_[model.genes_["q_value"] < FDR].sort_values("p_value", kind="stable")


def named_genes(model: FISHFactor) -> pd.DataFrame:
    """Those of them that have a word. The clearest of each pattern precedes the second of any."""
    called = called_genes(model)
    if "pattern" not in called:  # as in a file of format 1
        return called.iloc[:0]
    named = called[called["pattern"] != "even"]
    return named.iloc[named.groupby("pattern").cumcount().to_numpy().argsort(kind="stable")]


def _tested(model: FISHFactor) -> list[str]:
    if "q_value" not in model.genes_:
        return []
    tested, called = model.genes_.dropna(subset="q_value"), called_genes(model)
    against = sorted(set(tested["against"]), reverse=True) if "against" in tested else []
    references = " or from ".join(_REFERENCES[name] for name in against or ["others"])
    line = (
        f"Tested one by one, {len(called):,} of {count(len(tested), 'gene')} "
        f"{'differs' if len(called) == 1 else 'differ'} in location from {references}, at a false "
        f"discovery rate of {FDR}."
    )
    named = named_genes(model)
    if named.empty:
        return [f"{line} The clearest: {_listed(called.index[:5])}." if len(called) else line]
    if len(named) > MOST_GENES_TOLD:
        tally = ", ".join(f"{word} {n:,}" for word, n in named["pattern"].value_counts().items())
        line += f" Their patterns: {tally}."
    told = named.iloc[:MOST_GENES_TOLD]
    lines = [line, *(_gene_sentence(gene, row) for gene, row in told.iterrows())]
    if model.types_ is not None and told["pattern"].eq("polar").any():
        lines.append("In tissue, a polar gene may be spill-over that the cleaning left.")
    return lines


def _gene_sentence(gene: object, row: pd.Series) -> str:
    word = row["pattern"]
    start = f"{shorten(gene, 30)} {_GENE_PATTERNS.get(word, f'is {word}')}"
    if word in ("nuclear", "cytoplasmic") and pd.notna(row["expected_nuclear_fraction"]):
        return (
            f"{start}: {row['nuclear_fraction']:.0%} of its molecules are in the nucleus, against "
            f"{row['expected_nuclear_fraction']:.0%} for {_REFERENCES[row['against']]}."
        )
    if word in _ZONES:
        zones, where = _ZONES[word]
        density = max(row[f"density_{zone}"] for zone in zones)
        return f"{start}: {where} it is {density:.1f} times as dense as an even spread."
    if word == "foci":
        return f"{start}: they add {row['focal_neighbours']:.1f} close neighbours to a molecule."
    if word == "protrusion":
        return f"{start}, which hold {row['protrusion_fraction']:.0%} of its molecules."
    return f"{start}."


def _listed(genes: pd.Index) -> str:
    return ", ".join(shorten(gene, 30) for gene in genes)


def cautions(model: FISHFactor) -> list[str]:
    """What could mislead a reader who saw only the findings."""
    notes = spillover_notes(model.factors_)
    return notes if model.converged_ else [*notes, how_it_was_fitted(model)]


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
