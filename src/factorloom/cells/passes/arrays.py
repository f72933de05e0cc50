"""Arrays that may live on the CPU, in NumPy, or on a GPU, in CuPy."""

from dataclasses import fields, replace
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from factorloom.errors import InputError

Array: TypeAlias = Any  # on either device
Floats = NDArray[np.floating[Any]]  # on the CPU
Record = TypeVar("Record")


def namespace(array: Array) -> Any:
    """The array library that this array belongs to."""
    return np if isinstance(array, np.ndarray) else import_module("cupy")


def kernels(array: Array) -> Any:
    """The passes over molecules for the device that holds this array."""
    module = "kernel" if isinstance(array, np.ndarray) else "gpu_kernel"
    return import_module(f"{__package__}.{module}")


def to_host(array: Array) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def moved(record: Record, device: str) -> Record:
    """A dataclass with those of its fields that are typed `Array` on "cpu" or "cuda"."""
    move = to_host if device == "cpu" else import_module("cupy").asarray
    own: Any = record
    names = [field.name for field in fields(own) if field.type is Array]
    return replace(own, **{name: move(getattr(own, name)) for name in names})


def check_gpu() -> None:
    """Refuse, with the remedy, unless CuPy can see a GPU."""
    try:
        import_module("cupy").cuda.runtime.getDeviceCount()
    except ImportError as error:
        raise InputError(
            'device="cuda" needs CuPy and numba-cuda. Install factorloom with its gpu extra, or '
            'use device="cpu".'
        ) from error
    except RuntimeError as error:
        raise InputError(
            f'device="cuda" found no usable NVIDIA GPU ({error}). Check the driver, or use '
            'device="cpu".'
        ) from error


def vote_outputs(keys: Array, weights: Array, cavity: Array) -> tuple[Array, Array, Array]:
    """Each gene's tally, each cell's molecules by factor, and each slot's w . z, before a vote."""
    xp = namespace(keys)
    return (
        xp.zeros((len(weights), *cavity.shape[1:]), np.float32),
        xp.zeros((len(keys), weights.shape[1]), np.float32),
        xp.ones(keys.shape, np.float32),
    )
