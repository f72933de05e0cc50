"""Records whose parts, one from each block, add up to that of all blocks."""

from typing import Self


class Summable:
    """Gives a dataclass `+`, field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(mine + vars(other)[name] for name, mine in vars(self).items()))
