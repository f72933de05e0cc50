"""Run by test_gpu.py under Numba's CUDA simulator, with a stand-in for CuPy.

Like CuPy's, the stand-in's arrays refuse to mix with NumPy's or to turn into them unasked, so a
missing transfer fails here as it would on a GPU.
"""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

import factorloom as fl
from factorloom.cells import gpu_kernels, kernels


def unwrap(value):
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array was used on the device")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    return value.host if isinstance(value, DeviceArray) else value


def on_device(function):
    def call(*arguments, **options):
        result = function(*unwrap(arguments), **{k: unwrap(v) for k, v in options.items()})
        return DeviceArray(result) if isinstance(result, np.ndarray | np.generic) else result

    return call


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, host):
        self.host = np.asarray(host)

    def get(self):
        return self.host.copy()

    def __array__(self, *arguments, **options):
        raise TypeError("a device array was used on the host")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return on_device(getattr(ufunc, method))(*arguments, **options)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self.host, name)
        return on_device(member) if callable(member) else member


for name in ("getitem", "setitem", "len", "int", "float", "bool"):
    method = on_device(getattr(np.ndarray, f"__{name}__"))
    setattr(DeviceArray, f"__{name}__", method)

cupy = sys.modules["cupy"] = ModuleType("cupy")
cupy.__getattr__ = lambda name: on_device(getattr(np, name))
cupy.__file__ = __file__
cupy.asarray = lambda array, dtype=None: DeviceArray(np.array(array, dtype))
cupy.asnumpy = DeviceArray.get
cupy.cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 1))


class Launcher:
    def __init__(self, simulated):
        self.simulated = simulated

    def __getitem__(self, grid):
        return on_device(self.simulated[grid])


for name in ("_grad_loglik_kernel", "_score_kernel", "_loo_kernel"):
    setattr(gpu_kernels, name, Launcher(getattr(gpu_kernels, name)))


def agree(name, *arguments):
    there = [cupy.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments]
    found, expected = getattr(gpu_kernels, name)(*there), getattr(kernels, name)(*arguments)
    if name == "grad_loglik":
        found, expected = [found], [expected]
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine.get(), theirs, rtol=1e-4, atol=1e-5)
    return expected


def passes():
    random = np.random.default_rng(0)
    for shape, n_factors, width in [((1, 4, 6), 3, 4), ((3, 5, 4), 6, 8)]:
        genes = random.integers(5, size=(3, 12), dtype=np.uint64) << 48
        keys, counts = genes | random.integers(1 << 48, size=(3, 12), dtype=np.uint64), [12, 7, 1]
        weights = random.random((5, width), np.float32) * (np.arange(width) < n_factors)
        grids = random.random((3, n_factors, np.prod(shape)), np.float32)
        moments = random.random((3, n_factors + 1, width), np.float32)
        agree("grad_loglik", keys, np.array(counts), shape, weights, grids)
        factors, scores = agree("factors_and_scores", keys, np.array(counts), shape, weights, grids)
        agree("loo_sums", keys, np.array(counts), weights, moments, factors, scores)


def fit():
    # The third iteration is the first that updates the scales and profiles.
    molecules = fl.simulate_cells(2, 4, molecules=14, dimensions=3).molecules
    cpu, gpu = (
        fl.FISHFactor(2, dimensions=3, max_iter=3, n_jobs=1, device=device).fit(molecules)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.weights_, cpu.weights_, atol=1e-3)
    np.testing.assert_allclose(gpu.factors_at(molecules), cpu.factors_at(molecules), atol=0.02)


if __name__ == "__main__":
    {"kernels": passes, "fit": fit}[sys.argv[1]]()
