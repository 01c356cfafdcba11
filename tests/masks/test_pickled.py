"""Masks that release 0.1.0 pickled still open. That release wrote the files in `pickled/`."""

import pickle
from pathlib import Path

import pytest

from tests.masks.test_definitions import shown_by

PICTURES = {
    "causal": "x... xxx. xxx. xxxx",
    "prefix_tree": "x... xx.. xxx. x..x",
    "from_slices": "xxx. xx.. xxx. xxxx",
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_stored_mask_shows_the_same_pairs(name):
    mask = pickle.loads((Path(__file__).parent / "pickled" / f"{name}.pkl").read_bytes())
    assert shown_by(mask, 4)[0, 0].tolist() == [[c == "x" for c in row] for row in PICTURES[name].split()]
    if name == "prefix_tree":
        assert mask.position_ids.tolist() == [[0, 1, 2, 1]]
