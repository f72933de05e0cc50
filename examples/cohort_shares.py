"""From the cells of a cohort to patterns across its patients. See docs/groups.md."""

import numpy as np
import pandas as pd

import factorloom as fl
from factorloom.cells.experiments import simulate_samples

# Sixty simulated patients at two sites. A hidden trait keeps the first 12 genes in the nucleus,
# age does so for the next 4, and each site has a bias of its own for every gene.
random = np.random.default_rng(0)
patients = pd.DataFrame({"site": ["north", "south"] * 30, "age": random.uniform(30, 80, 60)})
trait, gene = random.normal(size=60), np.arange(50)
log_odds = (
    random.normal(0, 1.2, 50)
    + random.normal(0, 0.2, (2, 50))[np.arange(60) % 2]
    + 0.6 * np.outer(trait, gene < 12)
    + 0.03 * np.outer(patients["age"] - 55, (gene >= 12) & (gene < 16))
)
nuclear = 1 / (1 + np.exp(-log_odds))
molecules = simulate_samples(
    np.dstack([nuclear, 1 - nuclear]), np.ones((60, 50)), 8, patterns=("nucleus", "cytoplasm")
)

cells = fl.FISHFactor().fit(molecules)
factor = cells.profiles_.iloc[0].idxmax()  # the one that is densest in the cell's middle
shares = cells.sample_shares(molecules, by="sample")[factor]
print(f"Shares of {factor}: {len(shares)} patients x {shares.shape[1]} genes")

cohort = fl.FactorRegression().fit(shares, study=patients["site"], covariates=patients[["age"]])
print(f"Shared factors across the patients: {cohort.n_factors_}")
scores = cohort.scores_["factor_1"]
agreement = abs(np.corrcoef(scores, trait[scores.index.astype(int)])[0, 1])
print(f"The first follows the hidden trait with r = {agreement:.2f}")
print("Its leading genes:", *sorted(cohort.loadings_["factor_1"].abs().nlargest(12).index))
print("Changed by age:", *cohort.covariate_effects_.query("q_value < 0.05")["feature"])
