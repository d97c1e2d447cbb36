"""A process that has done a rank's imports, and forks ranks on request. For CPU ranks on Linux.

It only imports, so it has no threads or devices that a fork would break. Each rank is forked twice over, which makes
it the launcher's own child, like one that was started in the usual way.
"""

import ctypes
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module

from torchtitan_like.runtime import heartbeat
from torchtitan_like.runtime.parent import ending_with_parent

_REQUESTS = "TORCHTITAN_LIKE_FORK_REQUESTS"
_PR_SET_CHILD_SUBREAPER = 36
_ID_BYTES = 16
# The trainer, and what torch and the logs import only when they are first used.
_IMPORTS = (
    "torchtitan_like.trainer",
    "torchtitan_like.cli.train",
    "torch._dynamo",
    "torch.profiler._cupti_monitor",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
)


class ForkServer:
    """The launcher's handle on that process."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                command,
                env={**environment, _REQUESTS: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                preexec_fn=ending_with_parent(signal.SIGKILL),
            )

    def fork(self, variables: Mapping[str, str]) -> tuple[int, socket.socket] | None:
        """Fork a rank. Return its id and our end of its connection, or None if it or the server has died."""
        prctl = ctypes.CDLL(None).prctl
        if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            return None
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._requests, [json.dumps(variables).encode()], [theirs.fileno()])
            return int(ours.recv(_ID_BYTES, socket.MSG_WAITALL)), ours
        except (OSError, ValueError):
            ours.close()
            return None
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def close(self) -> None:
        self._requests.close()
        self.process.kill()
        self.process.wait()


def serve_forks() -> None:
    """If this process was started as the server, return only in each rank that it forks."""
    if _REQUESTS not in os.environ:
        return
    launcher, requests = os.getppid(), socket.socket(fileno=int(os.environ.pop(_REQUESTS)))
    gc.disable()
    for name in _IMPORTS:
        with suppress(ImportError):  # A rank that needs it will say so.
            import_module(name)
    gc.freeze()  # Or each rank's first collection would copy every page.
    gc.enable()
    while (request := socket.recv_fds(requests, 2**16, 1))[0]:
        connection = socket.socket(fileno=request[1][0])
        if between := os.fork():
            connection.close()
            if os.waitpid(between, 0)[1]:
                break
        elif os.fork():
            os._exit(0)
        else:
            requests.close()
            _become_rank(launcher, json.loads(request[0]), connection)
            return
    os._exit(1)


def _become_rank(launcher: int, variables: dict[str, str], connection: socket.socket) -> None:
    os.setsid()
    while (parent := os.getppid()) != launcher:
        if parent == 1 or not os.path.exists(f"/proc/{launcher}"):
            os._exit(1)
        time.sleep(0.001)
    if tie := ending_with_parent(signal.SIGKILL, launcher):
        tie()
    os.environ.update(variables, **{heartbeat.CONNECTION: heartbeat.describe(connection)})
    connection.sendall(str(os.getpid()).encode().ljust(_ID_BYTES))
    os.set_inheritable(connection.detach(), True)
    sys.modules["numpy"].random.seed()  # Python's own generator does this by itself.
