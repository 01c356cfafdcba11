"""`check_kernel` passes sound kernels, and names the fault of each broken one."""

import math

import pytest
import torch

import ringattn
from ringattn.kernels.adapters.math import Math
from ringattn.testing import check_kernel
from tests.kernels import samples
from tests.kernels.samples import Plain
from tests.kernels.stand_ins import attend, differentiate

SMALL = {"dtype": torch.float32, "head_size": 8}


@pytest.mark.parametrize(
    "kernel", ["auto", "math", Plain(), samples.TwoMethods(), samples.with_lse, samples.without_lse]
)
def test_sound_kernels_pass(kernel):
    assert check_kernel(kernel, **SMALL) is None


class Altered(Plain):
    def __init__(self, alter):
        super().__init__()
        self.alter = alter

    def forward(self, q, k, v, **mask):
        return self.alter(*super().forward(q, k, v, **mask))


class BottomRight(ringattn.Kernel):
    def forward(self, q, k, v, *, is_causal, scale):
        return attend(q, k, v, scale, high=k.shape[2] - q.shape[2] if is_causal else None)

    def backward(self, grad_out, q, k, *rest, is_causal, scale):
        return differentiate(
            grad_out, q, k, *rest, scale, high=k.shape[2] - q.shape[2] if is_causal else None
        )


class NeverCausal(Plain):
    def forward(self, q, k, v, *, is_causal, scale):
        return super().forward(q, k, v, is_causal=False, scale=scale)


class OwnScale(Plain):
    def forward(self, q, k, v, *, is_causal, scale):
        return super().forward(q, k, v, is_causal=is_causal, scale=q.shape[3] ** -0.5)


class EmptyRows(Math):
    def __init__(self, out, lse):
        super().__init__()
        self.fills = out, lse

    def forward(self, *args, **kwargs):
        out, lse = super().forward(*args, **kwargs)
        empty = lse == -math.inf
        return out.masked_fill(empty[..., None], self.fills[0]), lse.masked_fill(empty, self.fills[1])


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


class ForwardStrides(Plain):
    def forward(self, q, k, v, **mask):
        return super().forward(as_if_contiguous(q), k, v, **mask)


class BackwardStrides(Plain):
    def backward(self, grad_out, *rest, **mask):
        return super().backward(as_if_contiguous(grad_out), *rest, **mask)


class OwnLse(Plain):
    def backward(self, grad_out, q, k, v, out, lse, **mask):
        return super().backward(grad_out, q, k, v, *self.forward(q, k, v, **mask), **mask)


class SmoothsKeys(Plain):
    def forward(self, q, k, v, **mask):
        result = super().forward(q, k, v, **mask)
        k -= k.mean(2, keepdim=True)
        return result


class ReusesLse(Plain):
    def backward(self, grad_out, q, k, v, out, lse, **mask):
        grads = super().backward(grad_out, q, k, v, out, lse, **mask)
        lse *= 1.44
        return grads


class DropsSoftcap(Plain):
    supports = ringattn.Support(options=("softcap",))

    def forward(self, q, k, v, softcap=None, **mask):
        return super().forward(q, k, v, **mask)


def half_of_the_lse_gradient(q, k, v, **mask):
    out, lse = samples.with_lse(q, k, v, **mask)
    return out, (lse + lse.detach()) / 2


FAULTS = {
    "base 2": (Altered(lambda out, lse: (out, lse / math.log(2))), "the LSE is in base 2"),
    "shifted LSE": (Altered(lambda out, lse: (out, lse + 0.1)), "the LSE is off by 0.1"),
    "LSE shape": (Altered(lambda out, lse: (out, lse[..., None])), r"LSE has shape \[2, 4, 72, 1\]"),
    "no LSE": (Altered(lambda out, lse: (out, None)), "the LSE is None"),
    "LSE dtype": (Altered(lambda out, lse: (out, lse.half())), "expected float32 or wider"),
    "output layout": (Altered(lambda out, lse: (out.transpose(1, 2), lse)), "the output has shape"),
    "NaN": (Altered(lambda out, lse: (out * math.nan, lse)), "the output is off by nan"),
    "exception": (Altered(lambda out, lse: 1 / 0), "it raised ZeroDivisionError"),
    "scale": (OwnScale(), "full attention: the LSE is off"),
    "causal": (NeverCausal(), "causal mask: "),
    "alignment": (BottomRight(), "causal alignment, which must be top-left"),
    "empty rows at +inf": (EmptyRows(0, math.inf), "empty rows: .* an LSE of inf"),
    "empty rows at 0": (EmptyRows(0, 0), "empty rows: .* an LSE of 0"),
    "empty rows of NaN": (EmptyRows(math.nan, -math.inf), "empty rows: the output is off by nan"),
    "strides": (ForwardStrides(), "strides: the LSE is off"),
    "strides in backward": (BackwardStrides(), "strides: dq is off"),
    "merged LSE": (OwnLse(), "backward from a merged LSE: dq is off"),
    "input changed": (SmoothsKeys(), "forward changed its input k"),
    "input changed in backward": (ReusesLse(), "backward changed its input lse"),
    "option dropped": (DropsSoftcap(), "softcap: the LSE is off"),
    "function in base 2": (samples.base_2_lse, "Return the natural logarithm"),
    "LSE gradient dropped": (samples.detached_lse, "drops the gradient of its log-sum-exp"),
    "LSE gradient wrong": (half_of_the_lse_gradient, "backward from a merged LSE: dq is off"),
    "function that raises": (lambda q, k, v: v, "raised TypeError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_names_the_fault(fault):
    kernel, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        check_kernel(kernel, **SMALL)


def test_a_configuration_outside_the_declaration_is_no_fault():
    with pytest.raises(ValueError, match="it takes head sizes 64, not 8"):
        check_kernel(samples.declared(head_sizes=(64,)), **SMALL)


def test_an_approximate_kernel_is_allowed_more():
    kernel = Altered(lambda out, lse: (out * 1.02, lse))
    with pytest.raises(AssertionError, match=r"the output is off by 0\.02"):
        check_kernel(kernel, **SMALL)
    kernel.supports = ringattn.Support(approximate=True)
    check_kernel(kernel, **SMALL)
