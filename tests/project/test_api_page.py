"""Every public name is documented, its example runs, and docs/api.md is current."""

import inspect
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.kernels import registry
from ringattn.testing import run_on_ranks

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
api_page = import_module("scripts.api_page")

NAMES = api_page.public_names()

# They check nothing themselves.
NEVER_RAISE = {
    "ringattn.ContextParallelModel",
    "ringattn.ContextParallelModel.sampler",
    "ringattn.ContextParallelModel.global_loss",
    "ringattn.ContextParallelModel.disabled",
    "ringattn.ContextParallelModel.no_sync",
    "ringattn.Kernel",
    "ringattn.Kernel.load",
    "ringattn.testing.reference",
}

# One starts ranks of its own. The other would leave accelerate's state behind on ranks that other tests use.
IN_ONE_PROCESS = ["ringattn.testing.run_on_ranks", "ringattn.integrations.trainer.ContextParallelTrainer"]


def test_the_page_is_current():
    assert api_page.PAGE.read_text("utf-8") == api_page.current_page(), "python -m scripts.api_page"


@pytest.mark.parametrize("path", NAMES)
def test_the_docstring_is_complete(path):
    value, sections = NAMES[path], api_page.sections(NAMES[path])
    assert sections[""]
    assert sections["Example"]
    assert ("Raises" in sections) == (path not in NEVER_RAISE)
    if api_page.signature(value):
        signature = inspect.signature(value)
        described = {name for names, _ in api_page.entries(sections.get("Args", "")) for name in names}
        assert described == signature.parameters.keys() - {"self"}
        assert ("Returns" in sections) == (signature.return_annotation is not None)


def _run_example(path, namespace):
    owner = path.rpartition(".")[0]
    for each in [owner, path] if owner in NAMES else [path]:
        exec(compile(api_page.sections(NAMES[each])["Example"], each, "exec"), namespace)


def _run_examples(mesh, paths):
    setup = {"__name__": "__main__"}
    exec(api_page.SETUP, setup)
    for path in paths:
        with patch.dict(registry._registered):
            _run_example(path, dict(setup))
    return len(paths)


def test_the_examples_run_on_two_ranks():
    paths = [path for path in NAMES if path not in IN_ONE_PROCESS]
    assert run_on_ranks(_run_examples, 2, paths) == [len(paths)] * 2


@pytest.mark.parametrize("path", IN_ONE_PROCESS)
def test_the_example_runs_in_one_process(path, tmp_path, monkeypatch):
    if "Trainer" in path:  # It makes a folder, and would join torchrun's ranks.
        monkeypatch.chdir(tmp_path)
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name, raising=False)
    names = {"__name__": "__main__", "torch": torch, "ringattn": ringattn, "device": "cpu", "mesh": None}
    _run_example(path, names)
