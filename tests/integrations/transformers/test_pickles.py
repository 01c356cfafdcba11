"""A parallelized model that was pickled whole opens, whichever release wrote it."""

import lzma
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ringattn
from scripts.census.tiny import tiny_model
from tests.cases import on_ranks
from tests.integrations import zoo

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests" / "stored"  # Tiny models, by the format's version, with transformers 5.27.
HAS_THEIR_CLASSES = tuple(map(int, zoo.transformers.__version__.split(".")[:2])) >= (5, 27)


def load(name):
    return pickle.loads(lzma.decompress((STORED / f"model-{name}.pickle.xz").read_bytes()))


def as_built(model):
    plain = type(model)(model.config.__class__(**model.config.to_dict(), attn_implementation="eager"))
    plain.load_state_dict(model.state_dict())
    return plain.to(model.device)


@pytest.mark.skipif(not HAS_THEIR_CLASSES, reason="needs transformers 5.27")
@pytest.mark.parametrize("name", ["1-llama", "2-llama", "2-lfm2", "2-qwen3-vl", "2-whole-batches"])
@on_ranks(2)
def test_a_model_of_an_earlier_release(mesh, name):
    first, second = (load(name).to(mesh.device_type) for _ in range(2))
    second, batch = pickle.loads(pickle.dumps(second)), zoo.make_batch("plain", mesh.device_type, vocab=16)
    cp = ringattn.parallelize(first, mesh)
    zoo.assert_matches(first, cp, as_built(first), batch)
    zoo.assert_matches(second, cp, as_built(second), batch)  # Its first call migrates it.
    assert names_in(pickle.dumps(second)) == names_in(pickle.dumps(first)) == {"install.hook"}

    third = load(name).to(mesh.device_type)
    if name == "2-whole-batches":
        with pytest.raises(ValueError, match="lost its mesh"):
            third(**batch)
    else:
        torch.testing.assert_close(third(**batch).loss, as_built(third)(**batch).loss)


def names_in(data):
    """Each of ringattn's files that a pickle names, with the word after it."""
    words = [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]
    ours = [i for i, word in enumerate(words) if word.startswith("ringattn.")]
    return {f"{words[i].rpartition('.')[2]}.{words[i + 1]}" for i in ours}


def test_a_pickle_names_one_function_and_opens_in_a_new_process(tmp_path):
    model = tiny_model("Qwen3_5ForConditionalGeneration")
    cp, ids = ringattn.parallelize(model, None), torch.arange(40, 50)[None]
    loss = model(**cp.shard_batch({"input_ids": ids, "labels": ids})).loss
    loss.backward()
    data = pickle.dumps((model, ids))
    assert names_in(data) == {"install.hook"}
    (tmp_path / "new").write_bytes(data)
    program = f"""
import lzma, pickle
if {HAS_THEIR_CLASSES}:
    pickle.load(lzma.open({str(STORED / "model-2-qwen3-vl.pickle.xz")!r}))
model, ids = pickle.load(open({str(tmp_path / "new")!r}, "rb"))
print(model(ids, labels=ids).loss.item())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert float(printed.split()[-1]) == pytest.approx(loss.item(), rel=1e-5)
