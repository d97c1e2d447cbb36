"""The signals that ask a job to stop, as the launcher and the ranks both hear them."""

import os
import select
import signal
import threading
import time
from types import FrameType
from typing import Any

from torchtitan_like.config.faults import STOP_SIGNALS


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


class StopSignals:
    """Notes the first stop signal, to be acted on at a safe moment. A second Ctrl-C interrupts at once."""

    def __init__(self, says: str | None = None) -> None:
        self._says = says
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread handle signals.
            for number in STOP_SIGNALS:
                if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                    self._previous[number] = signal.signal(number, self._note)

    def restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            _drop_dead_outputs()
            if self._says:
                os.write(2, f"\n{signal_name(number)}: {self._says}\n".encode())  # `print` is not re-entrant.
        # One Ctrl-C can arrive twice in a moment: sent to the whole process group, and passed on by a parent.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt


def _drop_dead_outputs() -> None:
    """Ctrl-C also ends the `tee` that we write to, and a hang-up the terminal. Printing must not then cost the save."""
    time.sleep(0.1)  # They got the signal when we did.
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
