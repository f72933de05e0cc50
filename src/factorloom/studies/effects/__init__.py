"""Tests of the covariates' effects: a function of arrays, apart from the engine."""

from factorloom.studies.effects.contrasts import read_contrasts
from factorloom.studies.effects.observations import Observations
from factorloom.studies.effects.tables import EffectTables, effect_tables

__all__ = ["EffectTables", "Observations", "effect_tables", "read_contrasts"]
