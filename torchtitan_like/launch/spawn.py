"""Running a function on real ranks of this host, for `verify` and for tests.

Ranks are forked from a server that has already imported torch, so eight of them start in about a second.
"""

import multiprocessing
import os
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.cores import share_cores, usable_cores
from torchtitan_like.runtime.device import kind_of

Result = TypeVar("Result")
_PRELOAD = ["torch._dynamo", "torch.distributed.pipelining", "torchtitan_like.trainer"]


def run_ranks(
    size: int,
    function: Callable[..., Result],
    *arguments: Any,
    device: str = "cpu",
    timeout: float = 600,
    from_here: bool = False,
) -> list[Result]:
    """Call an importable `function(*arguments)` on each of `size` joined ranks, and return their results in order.

    Results should hold no tensors, which would be shared with a process that is gone; use numpy arrays or files.
    The first rank to fail ends them all, and its error is raised here. Ranks `from_here` are forks of this process,
    which must have neither threads at work nor a GPU.
    """
    context: Any = multiprocessing.get_context("fork" if from_here else "forkserver")
    context.set_forkserver_preload(_PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(size)]
        shared = (size, device, os.path.join(folder, "store"), dict(os.environ), timeout, function, arguments)
        ranks = [context.Process(target=_rank, args=(rank, pipes[rank][1], *shared)) for rank in range(size)]
        try:
            for process, (_, sender) in zip(ranks, pipes, strict=True):
                process.start()
                sender.close()
            return _collect(ranks, [receiver for receiver, _ in pipes], timeout)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _collect(ranks: list[Any], receivers: list[Connection], timeout: float) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    while waiting := [receiver for rank, receiver in enumerate(receivers) if rank not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            raise RunError(f"ranks {[receivers.index(r) for r in waiting]} did not finish within {timeout:.0f} s")
        rank = min(rank for rank, receiver in enumerate(receivers) if receiver in ready)
        try:
            error, results[rank] = receivers[rank].recv()
        except EOFError:
            ranks[rank].join(5)
            raise RunError(f"rank {rank} died without a message, with exit status {ranks[rank].exitcode}") from None
        if error is not None:
            raise error
    return [results[rank] for rank in range(len(receivers))]


def _rank(
    rank: int,
    sender: Connection,
    size: int,
    device: str,
    store: str,
    environment: dict[str, str],
    timeout: float,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    watch = threading.Thread(target=_end_with_parent, daemon=True)
    watch.start()
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
    torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // size)))
    if size > usable_cores():
        share_cores()
    try:
        if size > 1:
            backend = kind_of(device).backend
            limit = timedelta(seconds=timeout)
            dist.init_process_group(backend, store=dist.FileStore(store), rank=rank, world_size=size, timeout=limit)
        sender.send((None, function(*arguments)))
    except (ConfigError, RunError) as error:
        sender.send(((ConfigError if isinstance(error, ConfigError) else RunError)(str(error)), None))
    except BaseException:
        sender.send((RunError(f"rank {rank} failed:\n{traceback.format_exc()}"), None))
    # Stay until ended: leaving would close connections, and bury the real error under the peers' complaints.
    watch.join()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
