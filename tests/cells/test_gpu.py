"""The GPU path, as far as it can be checked without a GPU, and in full where there is one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import factorloom as fl
from factorloom.cells.arrays import check_gpu


def has_gpu():
    try:
        check_gpu()
    except fl.InputError:
        return False
    return True


@pytest.mark.parametrize("check", ["kernels", "fit"])
def test_agrees_with_the_cpu_under_the_cuda_simulator(check):
    # The simulator must be chosen before Numba is imported, hence a process of its own.
    script = Path(__file__).with_name("simulated_gpu.py")
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(
        [sys.executable, script, check], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_the_error_names_the_remedy():
    with pytest.raises(fl.InputError, match='device="cpu"'):
        fl.FISHFactor(2, device="cuda").fit(fl.simulate_cells(2).molecules)


@pytest.mark.skipif(not has_gpu(), reason="needs CuPy and an NVIDIA GPU")
@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_real_gpu_agrees_with_the_cpu(dimensions):
    cells = fl.simulate_cells(20, dimensions=dimensions)
    cpu, gpu = (
        fl.FISHFactor(3, dimensions=dimensions, device=device).fit(cells.molecules)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.weights_, cpu.weights_, atol=0.02)
