import pytest
import torch

from ringattn.kernels import registry
from tests.cases import DEVICE


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are so small that threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def qkv():
    generator = torch.Generator().manual_seed(0)
    tensors = (torch.randn(2, heads, 12, 8, generator=generator, dtype=torch.float64) for heads in (4, 2, 2))
    return [tensor.to(DEVICE).requires_grad_() for tensor in tensors]
