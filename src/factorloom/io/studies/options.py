"""What the stages of reading share: the user's options, and a table on its way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.tools import Tool
from factorloom.io.tables.loaded import LoadedTable

Orientation = Literal["auto", "rows", "columns"]
MOST_VALUES = 1_000_000_000
SAY_WHICH_WAY = "Say where the features are, with --features-in rows or --features-in columns."


@dataclass
class Reading:
    """The options of `read_studies` as they were typed, and what there is to say so far."""

    facts: list[str]  # the columns that have a role
    features: list[str]
    exclude: list[str]
    id_column: str | None
    features_in: Orientation
    long: list[str]
    values: str | None
    duplicates: str | None
    missing: list[str]
    views: bool | None
    drop_incomplete: bool
    layer: str | None
    encoding: str | None
    delimiter: str
    decimal: Literal[",", "."] | None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def missing_anywhere(self) -> list[str]:
        """Zero can be a missing value of a feature, but is a real one of sex or an event."""
        return [word for word in self.missing if word != "0"]


@dataclass
class StudyFile:
    """A table, and what is known of it. In the end its rows are its `samples`."""

    table: LoadedTable
    features_in: Orientation = "auto"
    samples: pd.Index | None = None
    matrix: pd.DataFrame | None = None  # an AnnData's features, beside its table of facts
    lacks_header: bool = False
    ids_at: int | None = None  # the column that names the rows
    tool: Tool = field(default_factory=lambda: Tool("", ""))
    usual_samples: np.ndarray | None = None  # the columns that a known tool gives to samples
    facts: Sequence[str] = ()  # what the format itself says is no feature
    has_views: bool = False
    listed: np.ndarray | None = None  # each sample's row in the sheet, or -1
    lacks_listed: bool = False  # whether the sheet has further samples
    sheet_column: int = 0  # where the sheet has these samples' ids
    unused: Sequence[str] = ()  # the columns that a turned table lost

    @property
    def name(self) -> str:
        return self.table.source

    @property
    def columns(self) -> list[str]:
        return self.table.names + ([] if self.matrix is None else self.matrix.columns.tolist())

    def no_header(self) -> InputError:
        return InputError(
            f"{self.name} has no header: it starts with {name_some(self.table.names, 3)}. Add a "
            "row of column names. If these are names, put a column called gene or sample first."
        )


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )
