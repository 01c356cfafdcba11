"""Write docs/api.md from the public names' docstrings: `python -m scripts.api_page`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import ringattn
import ringattn.integrations.trainer
import ringattn.kernels
import ringattn.testing

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

SETUP = """\
import os

import torch
from torch.distributed.device_mesh import init_device_mesh

import ringattn

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)"""

_INTRODUCTION = """\
# API reference

`python -m scripts.api_page` writes this page from the docstrings. `ringattn.__version__` is the version.

The examples run on two ranks, `torchrun --standalone --nproc-per-node 2 program.py`, after these lines.
A method's example continues its class's."""

# Their other methods serve the built-in kernels, or override a base class's.
_ONLY_METHODS = {
    "Kernel": ["forward", "backward", "load"],
    "ContextParallelAttention": ["forward"],
    "ContextParallelTrainer": [],
}


def public_names() -> dict[str, Any]:
    """Each public function, class and method, by its full name. A class's methods follow it."""
    modules = (ringattn, ringattn.masks, ringattn.layers, ringattn.memory, ringattn.kernels, ringattn.testing)
    exported = [(module, name) for module in modules for name in module.__all__]
    found = {}
    for module, name in [*exported, (ringattn.integrations.trainer, "ContextParallelTrainer")]:
        path = f"{module.__name__}.{name}"
        found[path] = value = getattr(module, name)
        if inspect.isclass(value):
            methods = [n for n in vars(value) if n[0] != "_" and inspect.isfunction(getattr(value, n))]
            found |= {f"{path}.{n}": getattr(value, n) for n in _ONLY_METHODS.get(value.__name__, methods)}
    return found


def sections(value: Any) -> dict[str, str]:
    """A Google-style docstring's sections by title. The text before them has the title ""."""
    text = inspect.cleandoc(value.__doc__ or "")
    parts = ["", *re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", text, flags=re.M)]
    return {title: textwrap.dedent(body).strip() for title, body in zip(parts[::2], parts[1::2], strict=True)}


def entries(section: str) -> list[tuple[list[str], str]]:
    """The names and the description of each `name, name: description` in a section."""
    lines = (line.partition(": ") for line in re.sub(r"\n +", " ", section).splitlines())
    return [(names.split(", "), description) for names, _, description in lines]


def signature(value: Any) -> str | None:
    """As the source spells it, which no version of torch changes. None for a class that users never call."""
    if value in (ringattn.Kernel, ringattn.Sharder, ringattn.ContextParallelModel):
        return None
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    name = node.name
    if isinstance(node, ast.ClassDef):
        fields = [ast.unparse(child) for child in node.body if isinstance(child, ast.AnnAssign)]
        init = [child for child in node.body if getattr(child, "name", "") == "__init__"]
        node = init[0] if init else ast.parse(f"def f(*, {', '.join(fields)}): ...").body[0]
    parameters = _parameters(node.args)
    returns = "" if inspect.isclass(value) else f" -> {ast.unparse(node.returns)}"
    if returns == " -> Iterator[None]":  # A generator under `contextmanager`.
        returns = " -> AbstractContextManager[None]"
    line = f"{name}({', '.join(parameters)}){returns}"
    return (
        line
        if len(line) <= 100
        else f"{name}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){returns}"
    )


def _parameters(node: ast.arguments) -> list[str]:
    def spell(argument: ast.arg, default: ast.expr | None) -> str:
        return (ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")).replace("'", '"')

    positional = [*node.posonlyargs, *node.args]
    spelled = list(map(spell, positional, [None] * (len(positional) - len(node.defaults)) + node.defaults))
    if node.posonlyargs:
        spelled.insert(len(node.posonlyargs), "/")
    if node.vararg or node.kwonlyargs:
        spelled.append(f"*{ast.unparse(node.vararg)}" if node.vararg else "*")
    spelled += map(spell, node.kwonlyargs, node.kw_defaults)
    if node.kwarg:
        spelled.append(f"**{ast.unparse(node.kwarg)}")
    return [parameter for parameter in spelled if parameter != "self"]


def _code(source: str) -> str:
    return f"```py\n{source}\n```"  # The manual's test would run "python" blocks, signatures included.


def _describe(path: str, value: Any) -> list[str]:
    is_method = "." in value.__qualname__
    blocks = [f"### `{value.__qualname__}`" if is_method else f"## `{path}`"]
    if line := signature(value):
        blocks.append(_code(line))
    for title, body in sections(value).items():
        if title in ("Args", "Attributes", "Raises"):
            items = (f"- `{'`, `'.join(names)}`: {description}" for names, description in entries(body))
            body = "\n".join(items)
        blocks += [f"**{title}**"] * bool(title) + [_code(body) if title == "Example" else body]
    return blocks


def current_page() -> str:
    names = public_names()
    top_level = [path for path, value in names.items() if "." not in value.__qualname__]
    contents = "\n".join(f"- [`{path}`](#{path.lower().replace('.', '')})" for path in top_level)
    blocks = [block for path, value in names.items() for block in _describe(path, value)]
    return "\n\n".join([_INTRODUCTION, _code(SETUP), contents, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
