"""Any mixture of sizes, placements and options equals the reference.

DRAWS and DRAWS_SEED in the environment make a longer or another run.
"""

import os

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.cases import LAYOUTS, ON_GPU, STRATEGIES, TOLERANCE, Case, Side, check, checkerboard, ripple
from tests.masks.samples import KINDS

SHARDERS = ("equipartition", "zigzag", "per_document", "balanced", "scattered")
# A GPU compiles for each head size, and has larger tiles to cross.
SIZES = [(32, 32), (32, 32), (32, 32), (20, 24)] if ON_GPU else [(8, 8), (8, 8), (5, 5), (8, 3), (4, 16)]
TUNINGS = {"head_chunks": [1, 2, 3], "ranks_per_step": [1, 2, 8], "overlap": [False, True]}
LONGEST = 300 if ON_GPU else 40


def draw_side(random, batch, documents):
    length = random.choice([random.randint(1, 8), random.randint(1, LONGEST), random.randint(1, LONGEST)])

    def boundaries():
        return [0, *sorted(random.randint(0, length) for _ in range(documents - 1)), length]

    def padding_row():
        start, stop = sorted(random.randint(0, length) for _ in range(2))
        holes = random.choice([0, 0, 0.3])
        start, stop = random.choice([(0, length), (0, stop), (start, length), (start, stop)])
        return [int(start <= i < stop and random.random() >= holes) for i in range(length)]

    prefix = random.randint(0, length)
    return Side(
        length,
        random.choice(SHARDERS),
        None if documents == 1 else random.choice([boundaries(), [boundaries() for _ in range(batch)]]),
        random.choice([None, None, None, [padding_row()] * batch, [padding_row() for _ in range(batch)]]),
        random.choice(
            [(0, 0)] * 6 + [(prefix // 2, random.randint(0, length - prefix)), (prefix, 0), (length, 0)]
        ),
    )


def draw_case(random):
    def sometimes(chance=0.2):
        return random.random() < chance

    ranks, layout = random.choice([1, 2, 2, 3, 3, 4, 4, 4, 8]), random.choice(list(LAYOUTS))
    batch, documents = 1 if layout == "thd" else random.randint(1, 3), random.choice([1, 1, 2, 5])
    key_heads, cross = random.randint(1, 4), sometimes(0.3)
    options = {"is_causal": sometimes(0.5), "align": random.choice(["top_left", "bottom_right"])}
    if sometimes(0.3):
        options["window_size"] = tuple(
            random.choice([-1, 0, 1, random.randint(0, LONGEST // 2)]) for _ in "lr"
        )
    if sometimes():
        options["scale"] = random.choice([0.1, 0.3, -0.2, 0.0])
    modified = sometimes(0.6)
    choices = {"softcap": 1.5, "dropout_p": 0.25}
    options |= {name: value for name, value in choices.items() if modified and sometimes(0.3)}
    choices = {"mask_mod": checkerboard, "score_mod": ripple}
    options |= {
        name: value for name, value in choices.items() if modified and sometimes(0.04 if ON_GPU else 0.2)
    }
    mask = random.choice(["bool", "bias", "learned"]), tuple(sometimes(0.6) for _ in range(4))
    sizes, is_indexed = random.choice(SIZES), sometimes(0.25)
    return ranks, Case(
        draw_side(random, batch, documents),
        draw_side(random, batch, documents) if cross else None,
        strategy=random.choice([*STRATEGIES, "auto"]),
        ring_ranks=random.choice([None] * 4 + [n for n in (1, 2, 3, 4) if ranks % n == 0]),
        batch=batch,
        heads=(key_heads * random.randint(1, 3), key_heads),
        sizes=sizes,
        indices=(random.randint(1, LONGEST // 2), sometimes(0.4)) if is_indexed else None,
        latent=sizes[1] <= sizes[0] and sometimes(0.6 if is_indexed else 0.05),
        dtype=random.choice([*TOLERANCE, *[torch.bfloat16 if ON_GPU else torch.float64] * 3]),
        layout=layout,
        options=options,
        mask=mask if modified and sometimes(0.5) else None,
        block_mask=random.choice(["BlockMask"] if cross else KINDS) if sometimes(0.4) else None,
        hiding=random.choice([-torch.inf, "min", -1e9]),
        changes=random.choice([None, *(name for name in choices if name in options)]),
        alibi=random.randint(1, 2) if modified and sometimes(0.3) else 0,
        sinks=sometimes(),
        lse=sometimes(),
        tuning={name: random.choice(values) for name, values in TUNINGS.items() if sometimes(0.7)},
        seed=random.randint(0, 1000),
        repeated=sometimes(0.5),
        link_speed=random.choice([None, 10.0]),
    )


@seed(int(os.environ.get("DRAWS_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("DRAWS", "200")),
    deadline=None,
    database=None,
    phases=[Phase.generate],  # A failure restarts the ranks, so shrinking one would take many minutes.
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True).map(draw_case))
def test_any_mixture_equals_the_reference(drawn):
    check(*drawn)
