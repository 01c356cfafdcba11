import gc
import os
from multiprocessing import forkserver
from pathlib import Path

import pytest

from ringattn.testing import ranks
from tests.cases import ON_GPU

MOST_THREADS = 1000 if ON_GPU else 80

os.environ["USE_HUB_KERNELS"] = "0"  # Or, on a GPU, transformers downloads kernels for pretrained models.


@pytest.fixture(scope="session", autouse=True)
def quick_ranks(request):
    """Start the server that ranks fork from, with the libraries that the models' tests need."""
    gc.freeze()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages: page faults are slow in a virtual machine.
    # On a GPU these imports may start CUDA, which does not survive a fork.
    if not ON_GPU and any(
        {"integrations", "project", "hosts"} & set(item.path.parts[-3:]) for item in request.session.items
    ):
        forkserver.set_forkserver_preload(["tests.preload"])
        forkserver.ensure_running()


@pytest.fixture(autouse=True)
def few_process_groups():
    """Each gloo group has a thread that wakes every 10 ms, so ranks that have made many are replaced."""
    yield
    for size, pool in list(ranks._pools.items()):
        if len(list(Path(f"/proc/{pool.processes[0].pid}/task").glob("*"))) > MOST_THREADS:
            ranks._pools.pop(size).close()
