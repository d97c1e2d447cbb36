"""What becomes of a process when its parent ends. Linux only, and imports no torch.

Plain torchrun kills each rank's process group 30 s after a signal, saved or not, and a group's leader cannot leave it.
So there the rank is a child of the process that torchrun started, and leaves the group for its last save.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torchtitan_like.config.faults import LAUNCHER_REPORTS, STOP_SIGNALS

_PR_SET_PDEATHSIG = 1
_BEHIND_PROXY = "TORCHTITAN_LIKE_BEHIND_PROXY"  # The rank's process id. In the environment, to survive an exec.


def ending_with_parent(number: signal.Signals, parent: int | None = None) -> Callable[[], None] | None:
    """Return a function for a child to call, which has it get that signal when its parent ends."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, parent or os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(number))
        if os.getppid() != parent:
            os._exit(1)

    return in_child


def fork_behind_proxy() -> None:
    """Under plain torchrun, fork, and return in the child. The parent passes on signals and the exit status."""
    tie = ending_with_parent(signal.SIGKILL)
    if tie is None or "TORCHELASTIC_RUN_ID" not in os.environ or LAUNCHER_REPORTS in os.environ:
        return
    awaited = {*STOP_SIGNALS, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if rank := os.fork():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))  # SIGUSR1 ends torchrun without a word to us.
        _act_as_proxy(rank, awaited)
    tie()
    os.environ[_BEHIND_PROXY] = str(os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _act_as_proxy(rank: int, awaited: set[signal.Signals]) -> NoReturn:
    while not (ended := os.waitpid(rank, os.WNOHANG))[0]:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            os.kill(rank, number)
    status = os.waitstatus_to_exitcode(ended[1])
    if status < 0:  # End by the same signal, which torchrun's summary names.
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.raise_signal(-status)
    os._exit(status % 256)


def outlive_proxy() -> None:
    """Leave the proxy's process group. Until all ranks have agreed to end, torchrun must be able to kill them."""
    if os.environ.pop(_BEHIND_PROXY, None) == str(os.getpid()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)
        os.setsid()
