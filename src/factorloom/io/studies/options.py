"""What the stages of reading share: the user's options, and a table on its way."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from factorloom.io.tables.loaded import LoadedTable

Orientation = Literal["auto", "rows", "columns"]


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


@dataclass
class StudyFile:
    """A table, and what is known of it. In the end its rows are its `samples`."""

    table: LoadedTable
    features_in: Orientation = "auto"
    samples: pd.Index | None = None
    matrix: pd.DataFrame | None = None  # an AnnData's features, beside its table of facts
    lacks_header: bool = False
    usual_samples: np.ndarray | None = None  # the columns that a known tool gives to samples
    facts: tuple[str, ...] = ()  # what the format itself says is no feature
    zero_is_missing: bool = False
    has_views: bool = False
    listed: np.ndarray | None = None  # each sample's row in the sheet, or -1
    sheet_column: int = 0  # where the sheet has these samples' ids
    unused: tuple[str, ...] = ()  # the columns that a turned table lost

    @property
    def name(self) -> str:
        return self.table.source

    @property
    def columns(self) -> list[str]:
        return self.table.names + ([] if self.matrix is None else self.matrix.columns.tolist())
