"""A tape does what its function would, for any later tensors."""

import ctypes
import weakref
from unittest.mock import patch

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils.flop_counter import FlopCounterMode

import ringattn
from ringattn.replay import Replayed, constant, launched, opaque
from ringattn.replay.tape import Tape
from ringattn.testing import reference
from tests.cases import (
    Case,
    Side,
    actual,
    assert_equal,
    assert_matches,
    assert_shards_equal,
    check_on_rank,
    every_strategy,
    expected,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    replaying,
    with_gradients,
)

TABLE = torch.arange(10.0)


class Counted:
    """A function under `Replayed`, and how often its body ran."""

    def __init__(self, function):
        self.function, self.runs = function, 0
        with replaying():
            self.replayed = Replayed(torch.device("cpu"))

    def body(self, *inputs):
        self.runs += 1
        return self.function(*inputs)

    def __call__(self, *inputs):
        return self.replayed(self.body, *inputs)

    def check(self, *inputs):
        assert_equal(self(*inputs), self.function(*inputs), atol=0)


def views_copies_and_lists(a, b, absent):
    total = a.new_empty(4, 6)
    total[:, :2].copy_(a.T[1:5, 2:4])
    total.view(torch.int64)[:, 1:] = b.reshape(4, 4).view(torch.int64)
    total.add_(TABLE[2:8], alpha=2)
    return [torch.cat([total, a[:4]], dim=0), (total[1], absent), a[2:], total.max(1).indices]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_body_runs_once(mode):
    function = Counted(views_copies_and_lists)
    with mode():
        for _ in range(3):
            function.check(torch.randn(6, 6), torch.randn(2, 8).T.contiguous(), None)
    assert function.runs == 1


def test_another_layout_or_sharing_gets_another_tape():
    function = Counted(lambda a, b: a[1:].contiguous() - 2 * b[:-1])
    for _ in range(2):
        x, y = torch.randn(4, 4), torch.randn(4, 4)
        both = torch.randn(3, 4, 4)
        for inputs in ((x, x), (x, y), (x.T, y), both[:2], (both[0], both[2]), (x.double(), y.double())):
            function.check(*inputs)
    assert function.runs == 6


@pytest.mark.parametrize(
    "body",
    [lambda x: x + 1 if x.sum() > 0 else x - 1, lambda x: x[x > 0] * 2, lambda x: x * opaque(torch.numel)(x)],
    ids=["a branch", "a shape", "a number"],
)
def test_what_may_depend_on_values_is_never_replayed(body):
    function = Counted(body)
    for values in ([1.0, 2, 3], [-1.0, -2, 1], [1.0, -1, 1]):
        function.check(torch.tensor(values))
    assert function.runs == 3


def test_an_opaque_step_runs_each_time_and_a_constant_once():
    calls = []

    @opaque
    def step(pair, *, more):
        calls.append("step")
        return torch.from_numpy(pair[0].numpy() * pair[1]) + more["x"], None

    @constant
    def table():
        calls.append("table")
        return torch.arange(3.0)

    function = Counted(lambda x: step((x[1:], 2), more={"x": x[:-1]})[0] * table())
    for _ in range(2):
        x = torch.randn(4)
        assert_equal(function(x), (x[1:] * 2 + x[:-1]) * torch.arange(3.0), atol=0)
    assert calls == ["step", "table", "step"]


def test_a_step_may_change_the_layout_of_its_result():
    makers = [torch.clone, lambda x: x.T.contiguous().T, lambda x: torch.cat([x, x])[3:]]
    for first, later in zip(makers, makers[1:] + makers[:1], strict=True):
        order = iter([first, later, later, later])
        function = Counted(lambda x, order=order: opaque(lambda x: next(order)(x))(x)[1:, 1] * 2)
        for _ in range(4):
            x = torch.randn(3, 3)
            assert_equal(function(x), x[1:, 1] * 2, atol=0)
        assert function.runs == 2


def test_a_broadcast_result_may_later_be_whole():
    step = opaque(lambda x: x * 2 if x.any() else x.new_zeros(()).expand_as(x))
    function = Counted(lambda x: step(x)[1:] + 1)
    for x in (torch.zeros(3), torch.randn(3)):
        function.check(x)


def test_nothing_is_recorded_where_modes_are_switched_off():
    function = Counted(lambda x: opaque(torch.neg)(x * 2))
    with no_dispatch():
        function(torch.ones(2))
    function.check(torch.randn(2))


def test_a_launch_is_given_addresses():
    def body(empty, x):
        out = torch.empty(2, 3)
        for target, source in ((out[0], x[2]), (out[1], x[0])):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), 12)
            launched(ctypes.memmove, target, source, 12)
        return out

    function = Counted(body)
    for _ in range(2):
        whole = torch.randn(4, 3)
        function.check(whole[:0], whole[1:])
    assert function.runs == 1


def test_a_tape_holds_no_tensor_past_its_last_use():
    seen, alive = [], []
    note = opaque(lambda x: seen.append(weakref.ref(x.untyped_storage())))
    count = opaque(lambda: alive.append(sum(storage() is not None for storage in seen)))

    def body(x):
        for _ in range(3):
            x = x + 1
            note(x)
        count()
        return x

    function = Counted(body)
    for _ in range(2):
        function(torch.zeros(2))
    count()
    assert alive == [1, 1, 0]


def test_a_mode_sees_the_function_itself():
    function = Counted(lambda x: x @ x)
    function(torch.ones(2, 2))
    with FlopCounterMode(display=False) as counter:
        function(torch.ones(2, 2))
    assert (function.runs, counter.get_total_flops()) == (2, 16)


@every_strategy
@on_ranks(4)
def test_a_repeated_call_plays_both_passes(mesh, strategy):
    packed = Side(37, "balanced", [0, 3, 30, 37], [[1] * 37, [i % 5 > 0 for i in range(37)]])
    plain = Case(
        Side(32),
        strategy=strategy,
        options={"is_causal": True},
        schedule={"head_groups": 2, "overlap": True},
        replayed=True,
    )
    options = {"dropout_p": 0.25, "softcap": 2.0, "window_size": (9, 2)}
    for case in (
        plain,
        plain.but(queries=Side(30, replicated=(3, 2)), sinks=True),
        plain.but(queries=packed, options=options, mask=("learned", (True,) * 4), alibi=1),
    ):
        with patch.object(Tape, "play", autospec=True, side_effect=Tape.play) as play:
            results = actual(mesh, case)
        assert play.call_count == 2, case
        assert_matches(case, results, expected(case))


@every_strategy
@on_ranks(2)
def test_layers_of_any_layouts_share_a_sharder(mesh, strategy):
    """All the forwards come before the backwards, so no tape may reuse a buffer."""
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 20)
    arrangements = [
        lambda q, k, v: (q, k, v),
        lambda q, k, v: (q, k, k),
        lambda q, k, v: torch.cat([q, k, v], 1).split([4, 2, 2], 1),
        lambda q, k, v: (q.transpose(1, 2).contiguous().transpose(1, 2), v, k),
    ]
    layers = []
    with replaying():
        for seed, arrange in enumerate(arrangements * 2):
            whole = leaves(random_qkv(20, seed=seed))
            shards = leaves(whole, sharder)
            out = ringattn.attention(*arrange(*shards), sharder, is_causal=True, strategy=strategy)
            layers.append((out, shards, reference(*arrange(*whole), is_causal=True), whole))
    for out, shards, truth, whole in reversed(layers):
        assert_shards_equal(sharder, with_gradients(out, shards[:2]), with_gradients(truth, whole[:2]))


@on_ranks(2)
def test_a_users_kernel_is_called_every_time(mesh):
    calls = []

    def kernel(q, k, v, *, is_causal, scale):
        calls.append(q.shape)
        return reference(q, k, v, is_causal=is_causal, scale=scale, return_lse=True)

    case = Case(Side(16), strategy="ring", kernel=kernel)
    check_on_rank(mesh, case)  # It is probed once.
    calls.clear()
    check_on_rank(mesh, case.but(replayed=True))
    assert len(calls) == 2 * 2 * 2  # Two calls, of two passes, of two steps.
