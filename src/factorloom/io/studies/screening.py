"""Which columns of numbers are no features, but ids, outcomes or other facts about the samples."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from factorloom.io.studies.columns import SAMPLE_FACT, SAMPLE_ID, plain_name

# Up to here, commands print every feature's name, and a mistake among them is seen.
MOST_LISTED = 60
_MOST_ODD = 10  # more may be a class of features, as named compounds are among numbered ones
_DOUBTFUL = re.compile(r"bmi|weight|height|y|\w*(time|score|risk|outcome|response|date)\w*")
_SYMBOL = re.compile(r"[A-Z]|Os")  # yttrium and osmium, not an outcome and overall survival
# Names of kinds that are rare among most features: `relapse` among `TP53`, or `v` among `x1`.
_KINDS_OF_NAME = (re.compile(r"[a-z]{3}(?<!orf)"), re.compile(r"^\D*$"))


def screen(numbers: pd.DataFrame, order: Sequence[str]) -> tuple[list[str], list[str]]:
    """Numeric columns that are plainly no features, and those that may not be.

    `order` is all the table's columns. Facts about samples mostly stand at either end of it.
    """
    names = numbers.columns.tolist()
    facts, doubtful = _by_name(names)
    sample = numbers.iloc[:: max(1, len(numbers) // 200)]
    whole = _few_whole_numbers(sample, facts)
    odd = _odd_names([name for name in names if name not in facts])
    odd_are_facts = len(names) > MOST_LISTED and len(odd) <= _MOST_ODD
    beyond = _beyond_the_rest(sample.drop(columns=list(facts)))
    candidates = set(names)
    for end in (order, order[::-1]):
        for name in (name for name in end if name in candidates and name not in facts):
            values = numbers[name][np.isfinite(numbers[name])]
            is_flag = name in whole and values.nunique() == 2
            if is_flag or _numbers_the_rows(values) or (name in odd and odd_are_facts):
                facts.add(name)
            elif name in odd | beyond or (name in whole and values.nunique() > 2):
                doubtful.add(name)
            elif name not in doubtful:
                break
    if len(whole) <= 5:
        doubtful |= {name for name in whole if numbers[name].nunique() > 1}
    doubtful |= _outside_the_series(names)
    # Whatever stands among the leading facts is probably one too.
    leading = order[: min(len(order) // 3, 30)][::-1]
    after_the_facts = len(list(takewhile(lambda n: n in candidates and n not in facts, leading)))
    doubtful = (doubtful | set(leading[after_the_facts:])) - facts
    return [name for name in names if name in facts], [name for name in names if name in doubtful]


def _by_name(names: list[str]) -> tuple[set[str], set[str]]:
    facts, doubtful = set(), set()
    for name, key in zip(names, map(plain_name, names), strict=True):
        is_total = name.startswith("__")  # as under an HTSeq count table
        is_fact = SAMPLE_FACT.fullmatch(key) and not _SYMBOL.fullmatch(name)
        if is_total or is_fact or SAMPLE_ID.fullmatch(key):
            facts.add(name)
        if _DOUBTFUL.fullmatch(key):
            doubtful.add(name)
    # Where most columns are named so, that is how this table names its features.
    most = 0.8 * len(names)
    return facts if len(facts) < most else set(), doubtful if len(doubtful) < most else set()


def _few_whole_numbers(sample: pd.DataFrame, facts: set[str]) -> set[str]:
    """The columns of whole numbers, if most columns have fractions."""
    values = sample.to_numpy()
    whole = set(sample.columns[~(values > np.floor(values)).any(axis=0)]) - facts
    return whole if 2 * len(whole) < sample.shape[1] - len(facts) else set()


def _odd_names(names: list[str]) -> set[str]:
    kinds = [set(filter(kind.search, names)) for kind in _KINDS_OF_NAME]
    return {name for kind in kinds if 20 * len(kind) <= len(names) for name in kind}


def _beyond_the_rest(sample: pd.DataFrame) -> set[str]:
    """Columns of which most values are larger than nearly all features ever get."""
    if sample.shape[1] < 10:
        return set()
    values = sample.to_numpy()
    highest = np.quantile(np.fmax.reduce(values, axis=0, initial=0), 0.9, method="lower")
    return set(sample.columns[2 * (values > 3 * highest).sum(axis=0) > len(sample)])


def _numbers_the_rows(values: pd.Series) -> bool:
    return len(values) >= 10 and bool((np.diff(values) == 1).all())


def _outside_the_series(names: list[str]) -> set[str]:
    """A few other names among x1, x2, x3 and so on."""
    stems = pd.Index([re.sub(r"\d+", "0", name.casefold()) for name in names], dtype=object)
    lone = np.flatnonzero(~stems.duplicated(keep=False))
    are_few = len(lone) <= min(5, len(names) / 5) and stems.nunique() <= len(lone) + 2
    return {names[at] for at in lone} if are_few else set()
