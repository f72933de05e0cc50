"""A fit on two Dask workers against one on two threads: overhead, bytes moved, and an estimate.

python benchmarks/cells_cluster.py [CELLS]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from loopback import loopback_cluster
from slides import Slide

import factorloom as fl
from factorloom.cells import estimator
from factorloom.cells.fitted import final_pass

ATLAS = 100_000_000


def metered(function, processes, readings):
    """`function`, noting the wall seconds, loopback bytes and each process's CPU of its calls."""

    def meters():
        cpu = [sum(process.cpu_times()[:2]) for process in processes]
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([time.perf_counter(), sent, *cpu])

    def call(*arguments, **options):
        before = meters()
        result = function(*arguments, **options)
        readings.append(meters() - before)
        return result

    return call


def main(n_cells):
    with tempfile.TemporaryDirectory() as name, loopback_cluster(Path(name)) as (client, workers):
        folder = Path(name)
        ids = [None, client.run_on_scheduler(lambda: psutil.Process().pid)]
        processes = [psutil.Process(pid) for pid in ids + [worker.pid for worker in workers]]
        Slide(3000, n_genes=20).write(folder / "small.parquet")
        Slide(n_cells).write(folder / "slide.parquet")
        # The workers import and compile here.
        fl.FISHFactor(3).fit(folder / "small.parquet", scheduler=client, work_dir=folder / "small")

        stores, passes, fits, saves, counts, models = [], [], [], [], [], []
        estimator.open_store = metered(estimator.open_store, processes, stores)
        map_blocks = final_pass.map_blocks

        def counting(function, store, blocks, *arguments):
            counts.append(np.diff(store.plan.starts)[blocks].sum())
            return map_blocks(function, store, blocks, *arguments)

        final_pass.map_blocks, estimator.final_pass = (
            counting,
            metered(estimator.final_pass, processes, passes),
        )
        for label, scheduler in (("threads", None), ("workers", client)):
            fit = metered(fl.FISHFactor(3, n_jobs=2).fit, processes, fits)
            models.append(
                fit(folder / "slide.parquet", scheduler=scheduler, work_dir=folder / label)
            )
            print(f"Two {label}: {fits[-1][0]:.1f} s, of which the last pass {passes[-1][0]:.1f} s")
        metered(models[1].save, processes, saves)(folder / "model.h5")

    same = all(getattr(models[0], n).equals(getattr(models[1], n)) for n in ("weights_", "cells_"))
    print(f"The same answer: {same}")
    print(f"Last pass, CPU: {passes[0][2]:.1f} s on threads, {passes[1][2:].sum():.1f} s on Dask")
    _, sent, own, scheduling, *working = passes[1] / counts[1]
    print(
        f"For each cell sent out: {sent:,.0f} bytes moved; CPU {1e6 * sum(working):.0f} µs on the "
        f"workers, {1e6 * scheduling:.1f} on the scheduler, at most {1e6 * own:.1f} on the client"
    )
    serial = {"reading and sorting": stores[1][0], "saving": saves[0][0]}
    print(f"Estimate for {ATLAS:,} cells, in proportion: {sent * ATLAS / 1e9:,.0f} GB moved,")
    print(f"  {sum(working) * ATLAS / 3600:.1f} CPU hours on the workers, and on the client")
    for stage, seconds in serial.items():
        print(f"  {seconds / n_cells * ATLAS / 3600:.2f} hours of {stage}")
    print(f"  at most {own * ATLAS / 3600:.2f} hours of collecting results")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
