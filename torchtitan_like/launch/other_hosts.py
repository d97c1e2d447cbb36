"""What a launcher learns of the other hosts through the attempt's store: their failures, and their heartbeats."""

import socket
import threading
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from torchtitan_like.launch.processes import Silence
from torchtitan_like.runtime.failure import Failure

_BEAT_SECONDS = 0.25
_EXCHANGE_TIMEOUT = timedelta(seconds=25)
_DONE = 2**40  # Added to a host's count of beats when its ranks have finished.


class OtherHosts:
    """Each host watches the next. A thread talks to the store, since a call to a host that is gone never returns."""

    def __init__(self, store: dist.Store, host: int, hosts: int) -> None:
        self._store, self._host, self._hosts, self._next = store, host, hosts, (host + 1) % hosts
        self._message: str | None = None
        self._messages: list[str] = []
        self._seen_here: Failure | None = None
        self._first: Failure | None = None
        self._next_name, self._heard, self._is_done, self._is_closed = "", {"store", "next"}, False, False
        self._silences = {"store": Silence(), "next": Silence()}
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._talk, name="hosts", daemon=True)
        self._thread.start()

    def first_failure(self, seen_here: Failure | None, timeout: float) -> Failure | None:
        heard, self._heard = self._heard, set()
        silent = [who for who, silence in self._silences.items() if silence.note(who in heard) > timeout]
        if "store" in silent or not (self._first or self._thread.is_alive()):
            return self._first or seen_here or Failure("the job's first host is gone")
        if silent and not seen_here and self._silences["store"].seconds < 1:
            seen_here = Failure(f"the host {self._next_name} has sent no heartbeat for {timeout:g} s")
        if seen_here:
            self._seen_here = seen_here
            self._wake.set()
            self._thread.join(2)
        return self._first or seen_here

    def say_goodbye(self) -> None:
        self._is_done = True
        self._wake.set()
        self._thread.join(60)

    def exchange(self, message: str) -> list[str]:
        """Send a last message and return every host's. The list is empty if a host is lost meanwhile."""
        self._message = message
        self.say_goodbye()
        return self._messages

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join(1)

    def _talk(self) -> None:
        store, count = self._store, 0
        with suppress(dist.DistError):
            store.set(f"host/{self._host}", socket.gethostname())
            while not (self._is_closed or self._first):
                is_done = self._is_done
                store.add(f"beats/{self._host}", _DONE if is_done else 1)
                if is_done:
                    return self._exchange(self._message) if self._message else None
                before, count = count, store.add(f"beats/{self._next}", 0)
                if count and not self._next_name:
                    self._next_name = store.get(f"host/{self._next}").decode()
                self._heard |= {"store", "next"} if count > before or count >= _DONE else {"store"}
                if self._seen_here:
                    self._seen_here.claim(store)
                self._first = Failure.first(store)
                self._wake.wait(0 if self._first else _BEAT_SECONDS)

    def _exchange(self, message: str) -> None:
        store, keys = self._store, [f"message/{host}" for host in range(self._hosts)]
        store.set(keys[self._host], message)
        store.wait(keys, _EXCHANGE_TIMEOUT)
        self._messages = [each.decode() for each in store.multi_get(keys)]
        if store.add("messages read", 1) == self._hosts:
            store.set("all have read", "")
        if self._host == 0:  # Its store must last until then.
            store.wait(["all have read"], _EXCHANGE_TIMEOUT)
