"""What a FISHFactor model file holds. docs/model-file.md describes it."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factorloom.cells.fitting.shared import Shared
from factorloom.cells.results.atlas import MOST_HELD, Atlas
from factorloom.io.results.model_file import create_model, open_model
from factorloom.io.results.records import read_records, write_records
from factorloom.io.results.trees import read_tree, reporting_damage, write_tree

if TYPE_CHECKING:
    from factorloom.cells.estimator import FISHFactor

KIND = "FISHFactor"


def save(model: "FISHFactor", path: str | PathLike[str]) -> None:
    atlas, settings = model._atlas, model.get_params()
    if model.genes is not None:
        settings["genes"] = [model.genes] if isinstance(model.genes, str) else list(model.genes)
    tree = {
        "settings": settings,
        "results": {name: value for name, value in vars(model).items() if name.endswith("_")},
        "shared": {name: getattr(model._shared, name) for name in Shared.__dataclass_fields__},
        "gene_shares": model._gene_shares,
        "atlas": {"factor_order": atlas.factor_order, "names": atlas.names, "homes": atlas.homes},
    }
    with create_model(path, KIND) as root:
        write_tree(root, tree)
        write_records(root.create_group("blocks"), atlas.blocks)


def load(estimator: type["FISHFactor"], path: str | PathLike[str]) -> "FISHFactor":
    with open_model(path, KIND) as root:
        tree: dict[str, Any] = read_tree(root)
        with reporting_damage(path):
            blocks = read_records(root["blocks"], Path(path).expanduser(), MOST_HELD)
    model = estimator(**tree["settings"])
    for name, value in tree["results"].items():
        setattr(model, name, value)
    model._shared, model._gene_shares = Shared(**tree["shared"]), tree["gene_shares"]
    model._atlas = Atlas(blocks, **tree["atlas"])
    return model
