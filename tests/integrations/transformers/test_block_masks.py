"""A `block_mask` in a batch."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.utils.rnn import pad_sequence

from ringattn import masks

pytest.importorskip("transformers")

from ringattn.testing import run_on_ranks
from tests.integrations.transformers.families import Pair


def _ids(mesh, batch_size, seq_len):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(32, 96, (batch_size, seq_len), generator=generator).to(mesh.device_type)


def _tree(mesh):
    """A prompt with two completions, and between them another root."""
    tree, ids = masks.prefix_tree([9, 4, 3, 7], [-1, 0, -1, 0]), _ids(mesh, 1, 23)
    prompt, first, other, second = ids[0].split([9, 4, 3, 7])
    targets = [
        torch.full_like(prompt, -100),
        *(F.pad(s[1:], (0, 1), value=-100) for s in (first, other, second)),
    ]
    batch = {"input_ids": ids, "shift_labels": torch.cat(targets)[None], "position_ids": tree.position_ids}

    def paths(segments, filler):
        samples = [torch.cat([segments[i] for i in path]) for path in ([0, 1], [2], [0, 3])]
        return pad_sequence(samples, True, filler)

    labels = paths(targets, -100)
    alone = {"input_ids": paths([prompt, first, other, second], 0), "labels": labels, "shift_labels": labels}
    for name in ("LlamaForCausalLM", "Gemma3ForCausalLM"):  # Gemma's window of 5 must count along a path.
        Pair(mesh, name).check(batch | {"block_mask": tree}, alone, (None, False))


def test_a_prefix_tree_equals_each_path_alone():
    run_on_ranks(_tree, 3)


def _prefixes(mesh):
    ids, index = _ids(mesh, 2, 23), torch.arange(23, device=mesh.device_type)
    batch = {"input_ids": ids, "labels": ids}
    for name, window in (("LlamaForCausalLM", 23), ("MistralForCausalLM", 5)):
        pair = Pair(mesh, name)
        for lengths in ([8, 8], [3, 14]):
            prefixes = torch.tensor(lengths, device=ids.device)

            def visible(b, h, i, j, prefixes=prefixes):
                return (j <= i) | (j < prefixes[b])

            mask = masks.causal(23, bidirectional=[(0, 8)])
            if lengths != [8, 8]:
                mask = create_block_mask(visible, 2, None, 23, 23, ids.device, BLOCK_SIZE=4)
            i, b = index[:, None], index[:2, None, None, None]
            dense = torch.where(visible(b, 0, i, index) & (i - index < window), 0.0, -torch.inf)
            pair.check(batch | {"block_mask": mask}, batch | {"attention_mask": dense})


def test_prefixes_equal_a_dense_mask():
    run_on_ranks(_prefixes, 2)


def _refusals(mesh):
    ids, causal = _ids(mesh, 1, 8), masks.causal(8)
    batch, cp = {"input_ids": ids, "block_mask": causal}, Pair(mesh, "LlamaForCausalLM").cp
    for odd, message in [
        (batch | {"block_mask": masks.causal(8, [(0, 3)])}, "disagree on the batch's block_mask"),
        (batch | {"block_mask": None}, "disagree on the batch's block_mask"),
        (batch | {"block_mask": masks.causal(9)}, "9 by 9 tokens, but the batch has 1 of 8"),
        (batch | {"block_mask": torch.ones(8, 8)}, "block_mask must be"),
        ({"input_ids": ids[:, :1], "block_mask": masks.causal(1)}, "every rank needs a token"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cp.shard_batch(odd if mesh.get_local_rank() else batch)
    with pytest.raises(ValueError, match="Run verify on a batch without one"):
        cp.verify(batch)
    with pytest.raises(ValueError, match="block_mask does not work with Lfm2ShortConv"):
        Pair(mesh, "Lfm2ForCausalLM").cp.shard_batch(batch)
    pair = Pair(mesh, "Llama4ForCausalLM")
    with pytest.raises(ValueError, match="has chunks or bidirectional images"):
        pair.model(**pair.cp.shard_batch(batch))


def test_what_cannot_follow_a_block_mask_raises_on_every_rank():
    run_on_ranks(_refusals, 2)
