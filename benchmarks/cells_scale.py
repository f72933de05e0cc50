"""`factorloom cells fit` on a simulated slide: time, peak memory, and the weights' accuracy.

python benchmarks/cells_scale.py --cells 100000 1000000     # time and memory at two sizes
python benchmarks/cells_scale.py --cells 100000 --cpus 2 1  # two CPUs against one
python benchmarks/cells_scale.py --cells 100000 --cpus --threads 3  # the same for `fit` alone
python benchmarks/cells_scale.py --cells 100000 --outlines  # of cells and nuclei
python benchmarks/cells_scale.py --cells 100000 --all-cells # against learning on every cell
python benchmarks/cells_scale.py --cells 1 --molecules 1000000
python benchmarks/cells_scale.py --cells 200 --molecules 25000 --genes 200 --factors 20
"""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import best_time, whole_command
from scipy.optimize import linear_sum_assignment
from slides import Slide

from factorloom import FISHFactor, simulate_cells, streaming
from factorloom.cells import regrouping

WELL_SEEN = 1000


def fit_command(path, output, n_factors, n_cpus, more=()):
    arguments = ["cells", "fit", path, "-o", output, "-k", n_factors, "--overwrite", *more]
    return whole_command(arguments, n_cpus)


def agreement(model, other):
    """The r of each factor's weights with its match in `other`, over well-seen genes."""
    genes = model.genes_.index[model.genes_["molecules"] >= WELL_SEEN]
    n = model.n_factors_
    r = np.corrcoef(model.weights_.loc[genes].T, other.loc[genes].T)[:n, n:]
    matched = r[linear_sum_assignment(-r)]
    return f"r {matched.min():.4f} (median {np.median(matched):.4f}) over {len(genes):,} genes"


def compare_threads(path, n_factors, repeats):
    """`fit` from the file on two threads and on one, in turn, so that both meet the same load."""
    FISHFactor(3).fit(simulate_cells(4).molecules)  # loads the compiled code
    fits = [partial(FISHFactor(n_factors, n_jobs=n_jobs).fit, path) for n_jobs in (2, 1)]
    two, one = np.median([[best_time(fit, 1) for fit in fits] for _ in range(repeats)], axis=0)
    print(f"fit: {two:.1f} s on two threads, {one:.1f} s on one, ratio {one / two:.2f}")


def learn_on_all_cells(path, n_factors):
    regrouping.LEARNING_MOLECULES = regrouping.MOST_LEARNING_CELLS = streaming.MOST_HELD = (
        sys.maxsize
    )
    return FISHFactor(n_factors).fit(pd.read_parquet(path, read_dictionary=["gene", "cell"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000])
    parser.add_argument("--molecules", type=int, default=250, help="the mean in a cell")
    parser.add_argument("--genes", type=int, default=5000)
    parser.add_argument("--factors", type=int, default=3)
    parser.add_argument("--cpus", type=int, nargs="*", default=[2], help="none: only simulate")
    parser.add_argument("--threads", type=int, help="time `fit` this often on 2 threads and on 1")
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--outlines", action="store_true", help="of cells and nuclei")
    parser.add_argument("--all-cells", action="store_true", help="also learn on every cell")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the slides")
    options = parser.parse_args()

    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        results = folder / "results"
        Slide(100, n_genes=20).write(small := folder / f"small.{options.format}")
        fit_command(small, results, 3, 1)  # compiles, the first time
        for n_cells in options.cells:
            sizes = (n_cells, options.molecules, options.genes, options.factors)
            slide, path = Slide(*sizes), folder / f"{'_'.join(map(str, sizes))}.{options.format}"
            if not path.exists():
                slide.write(unfinished := path.with_stem("partial"))
                unfinished.rename(path)
            outlines = path.with_name(f"{path.stem}_outlines.parquet")
            if options.outlines and not outlines.exists():
                slide.write_outlines(outlines)
            more = ["--outlines", outlines] * options.outlines
            for n_cpus in options.cpus:
                wall, cpu, peak = fit_command(path, results, options.factors, n_cpus, more)
                start = time.perf_counter()
                model = FISHFactor.load(saved := results / "model.h5")
                loading = time.perf_counter() - start
                print(
                    f"{n_cells:,} cells on {n_cpus} CPUs: {wall:.1f} s ({cpu:.1f} s of CPU), "
                    f"{peak:.2f} GB; the model has {saved.stat().st_size / 1e6:,.0f} MB and loads "
                    f"in {loading:.2f} s; against the truth {agreement(model, slide.weights)}",
                    flush=True,
                )
            if options.threads:
                compare_threads(path, options.factors, options.threads)
            if options.all_cells:
                other = learn_on_all_cells(path, options.factors).weights_
                print(f"Against learning on all cells: {agreement(model, other)}")


if __name__ == "__main__":
    main()
