"""A shard's own generator, under `torch.compile`."""

import torch

from ringattn.integrations.dropout import with_own_generator
from tests.cases import DEVICE


def test_a_compiled_forward_draws_from_its_ranks_generator():
    torch.compiler.reset()
    graphs, masks, next_draws = [], [], []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def forward(x, rank):
        return with_own_generator(rank, x.device, lambda x: torch.nn.functional.dropout(x), x + 1) != 0

    for rank, tokens in ((0, 64), (1, 65)):
        torch.manual_seed(0)
        masks.append(forward(torch.ones(tokens, device=DEVICE), rank)[:64])
        next_draws.append(torch.rand(3, device=DEVICE))
    assert not torch.equal(*masks) and torch.equal(*next_draws)
    assert any("dropout" in graph.code for graph in graphs)
