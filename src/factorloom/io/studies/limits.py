"""Detection limits: those that a table states or implies, and those that the user declares."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import judge_numbers
from factorloom.io.studies.columns import refuse_repeats
from factorloom.io.studies.table import LoadedTable
from factorloom.io.tables import open_table

Limits: TypeAlias = float | Mapping[Any, float] | pd.Series | str | PathLike[str] | None
_JUST_UNDER = 1e-3  # as a share of the value, and wide enough to outlast a logarithm and rounding


def censor(
    X: pd.DataFrame, stated: pd.Series, declared: pd.Series, notes: list[str], warnings: list[str]
) -> tuple[pd.DataFrame, pd.Series | None]:
    """The table with every value under a limit raised to it, and the limits.

    `X` and `stated` are as `Joined` holds them.
    """
    limits = np.fmax(stated.reindex(X.columns).to_numpy(), declared.reindex(X.columns).to_numpy())
    if np.isnan(limits).all():
        return X, None
    values = X.to_numpy()
    if (unstated := np.isneginf(limits)).any():
        # A zero beside <LOD was no more measured than that was.
        measured = np.isfinite(values) & (values != 0)
        least = values.min(axis=0, where=measured, initial=np.inf)
        if (never := unstated & np.isinf(least)).any():
            least[never] = least.min() if measured.any() else 0
            warnings.append(
                f"{name_some(X.columns[never])} are below an unstated limit throughout, so the "
                "table's least value stands in for it. Give the limits with --limits."
            )
        least = least[unstated]
        limits[unstated] = least - _JUST_UNDER * np.abs(least)
    below = values <= limits
    note = (
        f"Values below a detection limit: {below.sum():,} of {below.size:,}, "
        f"in {name_some(X.columns[below.any(axis=0)]) or 'no feature'}."
    )
    if numbers := (below & np.isfinite(values)).sum():
        note += f" Of these, {numbers:,} are numbers at or under their feature's limit."
    if unstated.any():
        note += " Where no limit is stated, it is just under the feature's least measured value."
    notes.append(note)
    raised = pd.DataFrame(np.where(below, limits, values), X.index, X.columns, copy=False)
    return raised, pd.Series(limits, X.columns, name="limit").dropna()


def declared_limits(limits: Limits, features: pd.Index, warnings: list[str]) -> pd.Series:
    """The user's limits, under the features' names."""
    if limits is None or isinstance(limits, int | float | np.number):
        return pd.Series(limits, features, float)
    if isinstance(limits, str | PathLike):
        file = open_table(limits)
        is_pair = file.names[0] and judge_numbers(pa.array(file.names[-1:]))[0][0]
        table = LoadedTable.read(file.without_header() if is_pair else file)
    elif isinstance(limits, Mapping | pd.Series):
        table = LoadedTable.from_frame(pd.Series(limits).reset_index(name="limit"), "limits=")
    else:
        raise InputError("limits is a number, a mapping by feature, or the path of a file.")
    if table.width != 2:
        raise InputError(f"{table.source} must have two columns: the feature and its limit.")
    given = pd.Series(table.without(0).to_numbers()[:, 0], table.labels(0).fillna("").tolist())
    spelling = {name.casefold(): name for name in features}
    given = given.rename(lambda n: n if n in features else spelling.get(n.casefold(), n))
    refuse_repeats(given.index, "feature", table.source)
    if len(unknown := given.index.difference(features)):
        problem = f"{table.source} has limits for {name_some(unknown)}, which are no features."
        if len(unknown) == len(given):
            raise InputError(f"{problem} The features are {name_some(features)}.")
        warnings.append(problem)
    return given
