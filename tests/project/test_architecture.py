"""A layer imports only those below it, no files import each other, and private names stay at home."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import ringattn

LAYERS = [
    {"__main__"},
    {"cli"},
    {"testing", "integrations"},
    {"layers"},
    {"inference", "memory"},
    {"api"},
    {"strategies"},
    {"runtime"},
    {"kernels", "sharders"},
    {"masks"},
    {"comm"},
    {"tensors"},
    {"plan"},
    {"_torch"},
]
ROOT = Path(ringattn.__file__).parent


FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_text()))
    )
    for path in ROOT.rglob("*.py")
}


def imported(module):
    """What a file imports, even inside a function or for types only."""
    for node in FILES[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def layer_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_a_layer_imports_only_those_below_it():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for module in FILES.keys() - {"ringattn"}:
        own, others = layer_of(module), {layer_of(name) for name in imported(module) if name in FILES} - {""}
        assert not {name for name in others if name != own and depth[name] <= depth[own]}, module


def test_no_files_import_each_other_in_a_circle():
    graph = {module: FILES.keys() & imported(module) for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_no_private_attribute_is_read_from_another_layer():
    homes, reads = {}, set()
    for module, nodes in FILES.items():
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                if ast.unparse(node.value) not in ("self", "super()"):
                    reads.add((node.attr, layer_of(module)))
            elif isinstance(node, ast.Attribute | ast.FunctionDef | ast.Name):
                name = getattr(node, "attr", None) or getattr(node, "name", None) or node.id
                homes.setdefault(name, set()).add(layer_of(module))
    private = {name for name in homes if name[0] == "_" and name[-1] != "_"} - {"_fields"}  # A named tuple's.
    reads = {(name, layer) for name, layer in reads if layer != "_torch"}  # Its job is torch's private names.
    assert not {(name, layer) for name, layer in reads if name in private and layer not in homes[name]}


def test_integrations_judge_no_code_by_its_text_or_its_callers():
    for path in (ROOT / "integrations").rglob("*.py"):
        for word in ("import ast", "getsource", "co_names", "f_back", "_getframe", "unittest", "__class__ ="):
            assert word not in path.read_text(), path
