"""Which columns of numbers are no features, but ids, outcomes or other facts about the samples."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from factorloom.io.studies.columns import SAMPLE_FACT, SAMPLE_ID, plain_name
from factorloom.io.studies.ids import stems

# Up to here, commands print every feature's name, and a mistake among them is seen.
MOST_LISTED = 60
_DOUBTFUL = re.compile(r"bmi|weight|height|y|\w*(time|score|risk|outcome|response|date|_size)\w*")
_SYMBOL = re.compile(r"[A-Z]|Os")  # yttrium and osmium, not an outcome and overall survival


def screen(X: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Columns that are plainly no features, and those that may not be.

    A name that is merely unlike the others sets nothing aside: XIST and glucose are features.
    """
    names = X.columns.tolist()
    keys = dict(zip(names, map(plain_name, names), strict=True))
    facts = {n for n in names if SAMPLE_FACT.fullmatch(keys[n]) or SAMPLE_ID.fullmatch(keys[n])}
    doubtful = {name for name in names if _DOUBTFUL.fullmatch(keys[name])}
    # Where most columns are named so, that is how this table names its features.
    facts, doubtful = (own if len(own) < 0.8 * len(names) else set() for own in (facts, doubtful))
    facts = {name for name in facts if not _SYMBOL.fullmatch(name)}
    facts |= {name for name in names if name.startswith("__")}  # the totals of HTSeq
    values = X.to_numpy()[:: max(1, len(X) // 200)]
    whole = set(X.columns[~(values > np.floor(values)).any(axis=0)]) - facts
    whole = whole if 2 * len(whole) < len(names) - len(facts) else set()
    highest = np.quantile(np.fmax.reduce(values, axis=0, initial=0), 0.9, method="lower")
    large = set(X.columns[2 * (values > 3 * highest).sum(axis=0) > len(values)])
    odd = whole | facts | doubtful | (large if len(names) >= 10 else set())
    words = {name for name in names if re.search("[a-z]{3}(?<!orf)", name)}  # relapse among TP53
    odd |= words if 20 * len(words) <= len(names) else set()
    for end in (names, names[::-1]):  # facts about samples mostly stand at either end
        for name in takewhile(lambda name: name in odd or _counts_rows(X[name]), end):
            distinct = X[name].nunique()
            if (name in whole and distinct == 2) or _counts_rows(X[name]):
                facts.add(name)
            elif distinct > 1:
                doubtful.add(name)
    doubtful |= {name for name in whole if len(whole) <= 5 and X[name].nunique() > 1}
    # Whatever stands among the leading facts is probably one too.
    leading = names[: min(len(names) // 3, 30)]
    doubtful.update(leading[: max((at for at, n in enumerate(leading) if n in facts), default=0)])
    doubtful = doubtful.union(outside_the_series(names)) - facts
    return [name for name in names if name in facts], [name for name in names if name in doubtful]


def outside_the_series(names: Sequence[str]) -> list[str]:
    """A few other names among x1, x2, x3 and so on."""
    alike = stems(names)
    lone = np.flatnonzero(~alike.duplicated(keep=False))
    are_few = len(lone) <= min(5, len(names) / 5) and alike.nunique() <= len(lone) + 2
    return [names[at] for at in lone.tolist()] if are_few else []


def _counts_rows(values: pd.Series) -> bool:
    return len(values) >= 10 and bool((values.diff().iloc[1:] == 1).all())
