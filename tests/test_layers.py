import ast
from graphlib import TopologicalSorter
from pathlib import Path

import factorloom

ROOT = Path(factorloom.__file__).parent
# A module may import from its own layer and from those before it.
LAYERS = [
    "errors progress compiling parallel labels codes polygons",
    "io",
    "cluster backend streaming",
    "studies",
    "tissue",
    "cells",
    "loading scverse",
    "report",
    "cli",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"  # which only hands on the public names
}


def imports(path):
    """The package's modules that a file imports, inside functions and for types too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("factorloom."):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("factorloom.")
                yield from {name if name in MODULES else name.rpartition(".")[0]} - {""}


def layer(module):
    (found,) = (at for at, names in enumerate(LAYERS) if module.split(".")[0] in names.split())
    return found


def test_imports_run_one_way():
    layers = {module: layer(module) for module in MODULES}
    pairs = [(module, used) for module, path in MODULES.items() for used in imports(path)]
    assert len(pairs) > 100
    assert [(module, used) for module, used in pairs if layers[used] > layers[module]] == []


def test_there_is_no_circle_and_every_import_exists():
    graph = {module: set(imports(path)) for module, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)
