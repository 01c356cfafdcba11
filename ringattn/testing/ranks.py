"""Run a function on several ranks of one machine, from an ordinary process."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


class Outcome(NamedTuple):
    ok: bool
    value: Any  # The function's result, or a traceback.


_AFTER_FAILURE = 3.0  # Seconds for the other ranks to finish once one has failed.


def run_on_ranks(
    function: Callable[..., Any], world_size: int, *args: Any, timeout: float = 180.0
) -> list[Any]:
    """Call `function(mesh, *args)` on each rank of a 1-D mesh, from an ordinary process.

    The ranks are started on first use and reused. They use NCCL if there is a GPU, sharing it if
    there are too few, and otherwise gloo. Under `torchrun` with `world_size` processes, those are
    the ranks. A script must call it under `if __name__ == "__main__":`.

    Args:
        function: A function that the ranks can import. Its result must be picklable.
        world_size: The number of ranks.
        args: Further arguments, which must be picklable.
        timeout: How many seconds the ranks may take.

    Returns:
        The ranks' results, in rank order.

    Raises:
        RuntimeError: A rank raised or died; the message has its traceback.
        TimeoutError: A rank hung; the message has its stack.
        ValueError: `world_size` is below 1.

    Example:
        from torch.distributed.device_mesh import DeviceMesh

        from ringattn.testing import run_on_ranks

        if __name__ == "__main__":
            assert run_on_ranks(DeviceMesh.get_local_rank, 2) == [0, 1]
    """
    if not dist.is_torchelastic_launched():
        return _run_in_pool(function, world_size, args, timeout)
    mesh, control = _launched_world()
    if mesh.size() == world_size:
        return _run_in_place(function, mesh, control, args, timeout)
    shared: list[Any] = [None]
    if mesh.get_rank() == 0:
        try:
            shared = [_run_in_pool(function, world_size, args, timeout)]
        except Exception as error:
            shared = [error]
    dist.broadcast_object_list(shared, group=control)
    if isinstance(shared[0], Exception):
        raise shared[0]
    return shared[0]


def join_world(rank: int, world_size: int, local_rank: int, local_size: int, **options: Any) -> DeviceMesh:
    """Start the default process group, and give its mesh."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo", rank=rank, world_size=world_size, **options)
        return init_device_mesh("cpu", (world_size,))
    if local_size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket"
        )
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    torch.cuda.init()
    dist.init_process_group("nccl", rank=rank, world_size=world_size, **options)
    return init_device_mesh("cuda", (world_size,))


def join_launched_world(**options: Any) -> DeviceMesh:
    """`join_world` for a process that `torchrun` started."""
    rank, size, local_rank, local_size = (
        int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    return join_world(rank, size, local_rank, local_size, **options)


class _Pool:
    def __init__(self, size: int) -> None:
        # Ranks fork from a server that has imported torch once, and has never touched a GPU.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor"])
        self._folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_serve, args=(child_end, rank, size, self._folder.name))
            process.start()
            child_end.close()
            self.pipes.append(parent_end)
            self.processes.append(process)

    def run(self, task: bytes, timeout: float) -> list[Outcome | None]:
        """Each rank's outcome, or None if it gave none in time."""
        for pipe in self.pipes:
            pipe.send_bytes(task)
        outcomes: dict[Any, Outcome] = {}
        deadline = time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
            ready: list[Any] = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                try:
                    outcomes[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcomes[pipe] = Outcome(False, "The process died.")
                if not outcomes[pipe].ok:
                    deadline = min(deadline, time.monotonic() + _AFTER_FAILURE)
        return [outcomes.get(pipe) for pipe in self.pipes]

    def stack(self, rank: int) -> str:
        os.kill(self.processes[rank].pid or 0, signal.SIGUSR1)
        path = Path(self._folder.name, f"stack{rank}")
        if not path.exists():
            return "It had not started."
        text = ""
        for _ in range(25):  # Until the rank has finished writing, which on a busy machine takes a while.
            time.sleep(0.2)
            before, text = text, path.read_text()
            if text and text == before:
                break
        return text

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_pools: dict[int, _Pool] = {}


@atexit.register
def _close_pools() -> None:
    while _pools:
        _pools.popitem()[1].close()


def _run_in_pool(function: Callable[..., Any], size: int, args: tuple[Any, ...], timeout: float) -> list[Any]:
    if size < 1:
        raise ValueError(f"world_size is {size}; expected at least 1.")
    task = pickle.dumps((function, args))
    pool = _pools.pop(size, None) or _Pool(size)
    try:
        outcomes = pool.run(task, timeout)
        if None in outcomes and all(outcome.ok for outcome in filter(None, outcomes)):
            hung = [rank for rank, outcome in enumerate(outcomes) if outcome is None]
            raise TimeoutError(
                f"{_name(function)} hung on ranks {hung} for {timeout:g} s. "
                f"Rank {hung[0]}:\n{pool.stack(hung[0])}"
            )
        results = _results(function, outcomes)
    except BaseException:
        pool.close()  # Its ranks may be in the middle of a collective.
        raise
    _pools[size] = pool
    return results


def _serve(pipe: Connection, rank: int, size: int, folder: str) -> None:
    with open(Path(folder, f"stack{rank}"), "w") as stack:
        faulthandler.register(signal.SIGUSR1, stack)
        for name in ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"):
            os.environ.pop(name, None)
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
        )
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
        torch.set_num_threads(1)
        if hasattr(os, "SCHED_BATCH") and not torch.cuda.is_available():
            # With more ranks than cores, gloo's threads would preempt the holder of a lock, and spin on it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        mesh = join_world(rank, size, rank, size, init_method=f"file://{folder}/store")
        if mesh.device_type == "cuda":  # Trainers take it for the GPU's number, and the ranks may share one.
            os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())

        def run(task: bytes) -> Any:
            function, args = pickle.loads(task)
            return function(mesh, *args)

        while True:
            try:
                task = pipe.recv_bytes()
            except EOFError:
                os._exit(0)
            pipe.send_bytes(pickle.dumps(_attempt(run, task)))


_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"


@cache
def _launched_world() -> tuple[DeviceMesh, Any]:
    if dist.is_initialized():
        mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))
    else:
        mesh = join_launched_world()
    return mesh, dist.new_group(backend="gloo", timeout=timedelta(hours=1))


def _run_in_place(
    function: Callable[..., Any], mesh: DeviceMesh, control: Any, args: tuple[Any, ...], timeout: float
) -> list[Any]:
    # A hung collective cannot be interrupted: print the stack, which names the test, and exit.
    faulthandler.dump_traceback_later(timeout, exit=True, file=_terminal())
    outcomes: list[Any] = [None] * mesh.size()
    try:
        dist.all_gather_object(outcomes, _attempt(function, mesh, *args), group=control)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return _results(function, outcomes)


@cache
def _terminal() -> int:
    """torchrun's standard error, since pytest captures this process's own."""
    try:
        return os.open(f"/proc/{os.getppid()}/fd/2", os.O_WRONLY | os.O_APPEND)
    except OSError:
        return 2


def _attempt(function: Callable[..., Any], *args: Any) -> Outcome:
    try:
        return Outcome(True, function(*args))
    except BaseException:  # pytest's own failures do not derive from `Exception`.
        return Outcome(False, traceback.format_exc())


def _results(function: Callable[..., Any], outcomes: list[Outcome | None]) -> list[Any]:
    failed = {rank: outcome.value for rank, outcome in enumerate(outcomes) if outcome and not outcome.ok}
    if failed:
        texts = {text: rank for rank, text in reversed(failed.items())}
        details = "\n".join(f"Rank {rank}:\n{text}" for text, rank in list(reversed(texts.items()))[:3])
        raise RuntimeError(f"{_name(function)} failed on ranks {list(failed)}.\n{details}")
    return [outcome.value for outcome in outcomes if outcome]


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", repr(function))
