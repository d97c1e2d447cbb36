"""Keeping a loader's worker process alive for as long as its rank."""

import multiprocessing
import os
import signal
import threading
from typing import Any

from torchtitan_like.config.faults import STOP_SIGNALS


def end_only_with_the_rank(worker_id: int) -> None:
    """Make a worker ignore the signals to stop that do not come from its rank.

    Slurm and torchrun signal the workers too, and torch answers a worker's death by failing the rank before it saves.
    """
    rank: Any = multiprocessing.parent_process()

    def watch() -> None:
        while rank.is_alive():
            received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
            if received and received.si_pid == rank.pid:
                break
        os._exit(0)

    os.setsid()  # torchrun kills the process group while a long save is still going on.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
