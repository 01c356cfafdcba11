"""attention-gym's masks, as `BlockMask`s, give what `flex_attention` gives on one device."""

import warnings

import torch
from attn_gym.masks import (
    batchify,
    block_diffusion,
    causal,
    dilated_sliding_window,
    document_mask,
    flamingo,
    global_sliding_window,
    jetspec,
    natten,
    prefix_lm,
    shared_prefix,
    sliding_window,
    sta,
    svg,
    vsa,
)
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    STRATEGIES,
    assert_shards_equal,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    with_gradients,
)

TOKENS = 64


def gym_masks():
    def tensor(*values):
        return torch.tensor(values, device=DEVICE)

    offsets = tensor(0, 21, 30, 50, TOKENS)
    mask_mods = {
        "causal": causal.causal_mask,
        "window": sliding_window.generate_sliding_window(19),
        "dilated": dilated_sliding_window.generate_dilated_sliding_window(20, 3),
        "global": global_sliding_window.generate_global_sliding_window(9, tensor(*range(TOKENS)) % 37 == 0),
        "prefix-LM": prefix_lm.generate_prefix_lm_mask(27),
        "documents": document_mask.generate_doc_mask_mod(causal.causal_mask, offsets),
        "packed": document_mask.generate_packed_causal_doc_mask_mod(offsets),
        "shared prefix": shared_prefix.generate_shared_prefix_mask_mod(offsets, tensor(0, 0, 0, 3)),
        "batchify": batchify.batchify_mask_mod(causal.causal_mask, 32),
        "block diffusion": block_diffusion.generate_block_diffusion_mask(TOKENS // 2, 4),
        "JetSpec": jetspec.generate_jetspec_training_mask_mod(16, 8),
        "NATTEN": natten.generate_natten(8, 8, 3, 3),
        "tiled NATTEN": natten.generate_tiled_natten(8, 8, 5, 5, 4, 4),
        "Morton NATTEN": natten.generate_morton_natten(8, 8, 3, 3),
        "tiles in 2-D": sta.generate_sta_mask_mod_2d((8, 6), (6, 2), (2, 2), text_seq_len=16),
        "tiles in 3-D": sta.generate_sta_mask_mod_3d((4, 4, 4), (2, 2, 2), (2, 2, 2)),
        "spatial": svg.generate_spatial_head_mask_mod(4, 6, 10, attn_sink=True, round_width=8),
        "temporal": svg.generate_temporal_head_mask_mod(4, 6, 10),
    }
    for name, mask_mod in mask_mods.items():
        yield name, create_block_mask(mask_mod, None, None, TOKENS, TOKENS, DEVICE, BLOCK_SIZE=8)
    images = flamingo.generate_vision_cross_attention_mask_mod(tensor((0, 30), (20, 64), (40, 50)), 11)
    yield "cross-attention", create_block_mask(images, None, None, TOKENS, 33, DEVICE, BLOCK_SIZE=8)
    yield "causal, from tables", causal.create_causal_block_mask_fast(2, 4, TOKENS, TOKENS, DEVICE, 16)
    chosen = torch.rand(2, 4, 8, 8, generator=torch.Generator().manual_seed(0)).topk(3).indices.to(DEVICE)
    by_head = vsa.create_vsa_block_mask(chosen.int(), 8, 8)
    # Uncompiled, `flex_attention` reads only the mask_mod.
    by_head.mask_mod = vsa.generate_vsa_mask_mod(chosen, 8)
    yield "top-k for each head", by_head


@on_ranks(4)
def test_attention_gyms_masks(mesh):
    for i, (name, mask) in enumerate(gym_masks()):
        queries, keys = mask.seq_lengths
        whole = leaves([random_qkv(queries)[0], *random_qkv(keys)[1:]])
        # FlexAttention has no backward on the CPU, so the gradients are held to the reference.
        shown = create_mask(mask.mask_mod, 2, 4, queries, keys, DEVICE)
        truth = with_gradients(reference(*whole, attn_mask=shown), whole)
        if i % 4 == mesh.get_rank():
            with warnings.catch_warnings(action="ignore"):  # That it is not compiled.
                flex = flex_attention(*(t.detach() for t in whole), block_mask=mask, enable_gqa=True)
            torch.testing.assert_close(flex, truth[0], msg=name)

        for strategy in STRATEGIES:
            own_mesh = mesh_for(mesh, strategy)
            sharder = ringattn.BalancedSharder(own_mesh, queries, block_mask=mask)
            kv_sharder = sharder if keys == queries else ringattn.ZigzagSharder(own_mesh, keys)
            qkv = *leaves(whole[:1], sharder), *leaves(whole[1:], kv_sharder)
            out = ringattn.attention(*qkv, sharder, kv_sharder=kv_sharder, block_mask=mask, strategy=strategy)
            results = with_gradients(out, qkv)
            assert_shards_equal(sharder, results[:2], truth[:2])
            assert_shards_equal(kv_sharder, results[2:], truth[2:])
