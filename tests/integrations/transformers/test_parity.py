"""Loss and every gradient equal one process's. Run with -s to see the errors."""

from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ringattn
from ringattn.integrations.verify import _rounding_in_head
from ringattn.testing import run_on_ranks
from tests.integrations import zoo

KINDS = ("plain", "padded", "packed")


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


def smollm2_and_text(device):
    model = zoo.transformers.AutoModelForCausalLM.from_pretrained(
        zoo.PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = zoo.transformers.AutoTokenizer.from_pretrained(zoo.PRETRAINED)
    ids = tokenizer(topics["assert"], return_tensors="pt").input_ids
    return model.to(device).train(), ids[:, :69].view(3, 23).to(device)


def with_the_head_in_float64(hidden, weight, bias=None, linear=F.linear):
    """In float32, a GPU's sum over the vocabulary puts one process's own gradients off by 4e-4."""
    is_head = len(weight) > 10_000
    return linear(hidden.double(), weight.double()).float() if is_head else linear(hidden, weight, bias)


@mock.patch.object(F, "linear", with_the_head_in_float64)
def _pretrained(mesh):
    device = mesh.device_type
    model, ids = smollm2_and_text(device)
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
    print(f"{zoo.PRETRAINED} at CP = {ranks}: {error:.1e}")
    assert 0 < error < zoo.TOLERANCE


def _verify_pretrained(mesh):
    model, ids = smollm2_and_text(mesh.device_type)
    for name, parameter in model.named_parameters():  # The norms' errors are the largest, and quick to send.
        parameter.requires_grad_("norm" in name)
    cp, batch = ringattn.parallelize(model, mesh), {"input_ids": ids, "labels": ids}
    assert _rounding_in_head(model) == pytest.approx(5.9e-3, rel=0.01)
    assert _rounding_in_head(model.model) == 0  # A table that is only looked up has no such sum.
    errors = cp.verify(batch)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 0.01 * out.roll(1, dims=1))
    with pytest.raises(ValueError, match="differs from the unsharded one"):
        cp.verify(batch)
    return errors


@pytest.mark.slow
def test_verify_tells_a_real_vocabularys_rounding_from_a_faint_token_shift():
    errors = run_on_ranks(_verify_pretrained, 4, timeout=600)[0]
    assert errors["loss"] < zoo.TOLERANCE
