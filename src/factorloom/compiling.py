"""How the package's loops are compiled: cached, free of Python's lock, and with SIMD lanes.

Lanes are four or sixteen float32 values that Numba holds in SIMD registers.
The fit's kernel works on four factors at a time, and the search for neighbours on sixteen
molecules. Numba's vectoriser does not find that by itself, and lanes make both faster.
Lanes take `+ - * /` with each other and with numbers.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, NullCache
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import ArrayLike, NDArray


class _Cache(FunctionCache):
    """Numba's own lets a full disk stop the work, although the code is compiled by then."""

    def save_overload(self, sig: object, data: object) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            # The index is written first, and may now point to the code of an older version.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()
            _warn_uncached(error.strerror)


class _NoCache(NullCache):
    def save_overload(self, sig: object, cres: object) -> None:
        _warn_uncached("no folder for it can be written to")


@cache
def _warn_uncached(reason: str) -> None:
    warnings.warn(
        f"Compiled code cannot be kept ({reason}), so each run compiles it again. To save that "
        "time, set NUMBA_CACHE_DIR to a folder of your own that has room.",
        stacklevel=1,
    )


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True, **options)`, which also works where no cache can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        loop: Any = njit(**options)(function)
        try:
            loop._cache = _Cache(function)
        except RuntimeError:  # as in a read-only install with no home
            loop._cache = _NoCache()
        return loop

    return decorate


compiled = compiler(nogil=True, error_model="numpy")
# For arithmetic that may be reordered, and so vectorised.
vectorised = compiler(nogil=True, fastmath=True, error_model="numpy")


def frozen(array: ArrayLike) -> NDArray[Any]:
    """A contiguous, read-only view. Numba compiles a loop anew for each other kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


LANES, WIDE = 4, 16

Values = Sequence[ir.Value]
# What an intrinsic returns: its signature, and the function that emits its code.
Definition = tuple[Signature, Callable[..., object]]

_INDEX = ir.IntType(32)

# Callers leave out an intrinsic's first argument, which a type checker cannot know.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"factorloom.compiling{width}")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType(), self.width)


_lanes, _wide = _LanesType(LANES), _LanesType(WIDE)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: _LanesType) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _address(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Values,
    vector: ir.VectorType,
) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())


def _load(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
) -> ir.Value:
    vector = arguments[2].type if len(arguments) > 2 else signature.return_type.vector
    address = _address(context, builder, signature, arguments, vector)
    return builder.load(address, align=4, typ=vector)


def _store(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
) -> None:
    address = _address(context, builder, signature, arguments, arguments[2].type)
    builder.store(arguments[2], address, align=4)


def _positive(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
) -> ir.Value:
    zeros = ir.Constant(arguments[0].type, None)
    return builder.select(builder.fcmp_ordered(">", arguments[0], zeros), arguments[0], zeros)


def _add_to(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
) -> None:
    summed = builder.fadd(_load(context, builder, signature, arguments), arguments[2])
    _store(context, builder, signature, (*arguments[:2], summed))


def _total(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
) -> ir.Value:
    vector = arguments[0]
    for order in ([2, 3, 0, 1], [1, 0, 3, 2]):
        mask = ir.Constant(ir.VectorType(_INDEX, LANES), order)
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, mask))
    return builder.extract_element(vector, _INDEX(0))


@intrinsic
def load(typing: Context, array: types.Array, start: types.Integer) -> Definition:
    """`array[start : start + LANES]` of a flat float32 array, without a bounds check."""
    return _lanes(array, types.intp), _load


@intrinsic
def load_wide(typing: Context, array: types.Array, start: types.Integer) -> Definition:
    """The same for `WIDE` values."""
    return _wide(array, types.intp), _load


@intrinsic
def positive(typing: Context, value: _LanesType) -> Definition:
    """`max(value, 0)` in each lane."""
    return value(value), _positive


@intrinsic
def store(
    typing: Context, array: types.Array, start: types.Integer, value: _LanesType
) -> Definition:
    """Put the lanes in the array, from `start` on."""
    return types.none(array, types.intp, value), _store


@intrinsic
def add_to(
    typing: Context, array: types.Array, start: types.Integer, value: _LanesType
) -> Definition:
    """`array[start : start + LANES] += value`."""
    return types.none(array, types.intp, _lanes), _add_to


@intrinsic
def total(typing: Context, value: _LanesType) -> Definition:
    """The sum of the lanes."""
    return types.float32(_lanes), _total


def _define(operation: Callable[..., object], instruction: str) -> None:
    @type_callable(operation)
    def result_type(context: Context) -> Any:
        return lambda left, right: next(
            (t for t in (left, right) if isinstance(t, _LanesType)), None
        )

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        operands = []
        for value, numba_type in zip(arguments, signature.args, strict=True):
            if not isinstance(numba_type, _LanesType):
                number = context.cast(builder, value, numba_type, types.float32)
                value = ir.Constant(signature.return_type.vector, ir.Undefined)
                for lane in range(signature.return_type.width):
                    value = builder.insert_element(value, number, _INDEX(lane))
            operands.append(value)
        return getattr(builder, instruction)(*operands)

    for operand_types in (
        (_LanesType,) * 2,
        (_LanesType, types.Number),
        (types.Number, _LanesType),
    ):
        lower_builtin(operation, *operand_types)(lower)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
