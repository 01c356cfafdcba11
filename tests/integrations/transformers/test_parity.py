"""Loss and every gradient equal one process's. Run with -s to see the errors."""

import pytest
import torch

import ringattn
from ringattn.testing import run_on_ranks
from tests.integrations import zoo

KINDS = ("plain", "padded", "packed")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _tiny(mesh, name):
    errors = []
    for reentrant in (None, False, True):
        reference, model = (zoo.build(name, mesh.device_type) for _ in range(2))
        if reentrant is not None:
            for each in (reference, model):
                each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        cp = ringattn.parallelize(model, mesh)
        assert model.state_dict().keys() == reference.state_dict().keys()
        for kind in KINDS[2:] if reentrant else KINDS:
            errors.append(zoo.assert_matches(model, cp, reference, zoo.make_batch(kind, mesh.device_type)))
    return max(errors)


@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_tiny_model(ranks, name):
    error = max(run_on_ranks(_tiny, ranks, name))
    print(f"{name} at CP = {ranks}: {error:.1e}")
    assert error < zoo.TOLERANCE


def _pretrained(mesh):
    from pydoc_data.topics import topics

    device = mesh.device_type
    model = zoo.transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    model.to(device).train()
    ids = zoo.transformers.AutoTokenizer.from_pretrained(PRETRAINED)(
        topics["assert"], return_tensors="pt"
    ).input_ids
    ids = ids[:, :69].view(3, 23).to(device)
    batches = [zoo.make_batch(kind, device) for kind in KINDS]
    batches = [b | {"input_ids": ids, "labels": ids.where(b["labels"] >= 0, -100)} for b in batches]
    # Each batch is judged on one rank, so that the ranks share the work of the unsharded runs.
    mine = range(mesh.get_local_rank(), len(batches), mesh.size())
    expected = {i: zoo.step(model, zoo.one_process(model, batches[i]).loss) for i in mine}
    cp, errors = ringattn.parallelize(model, mesh), [0.0]
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        for i, batch in enumerate(batches):
            with cp.no_sync():
                actual = zoo.step(model, model(**cp.shard_batch(batch)).loss / mesh.size())
            for work in [
                torch.distributed.reduce(t, i % mesh.size(), async_op=True) for t in actual.values()
            ]:
                work.wait()
            if i in expected:
                errors.append(zoo.worst_error(actual, expected[i])[0])
            del actual
    return max(errors)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.slow
def test_pretrained_model(ranks):
    error = max(run_on_ranks(_pretrained, ranks, timeout=600))
    print(f"{PRETRAINED} at CP = {ranks}: {error:.1e}")
    assert 0 < error < zoo.TOLERANCE
