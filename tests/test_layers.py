"""A layer imports only those below it."""

import ast
from pathlib import Path

import ringattn

LAYERS = [
    {"__main__"},
    {"cli"},
    {"testing", "integrations"},
    {"layers"},
    {"api"},
    {"strategies"},
    {"runtime"},
    {"kernels", "sharders"},
    {"masks"},
    {"comm", "tensors"},
    {"plan"},
    {"_torch"},
]
ROOT = Path(ringattn.__file__).parent


def imported(path):
    """The layers that a file imports, even inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("ringattn."))


def test_a_layer_imports_only_those_below_it():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        assert not {name for name in imported(path) if name != own and depth[name] <= depth[own]}, path
