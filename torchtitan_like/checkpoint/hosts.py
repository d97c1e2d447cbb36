"""`HostMemory`: the run's folder in this host's memory, and which ranks and hosts there are around it."""

import hashlib
import os
import secrets
import shutil
import socket
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from torchtitan_like.checkpoint.peers import Peer, PeerServer
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime import folder_locks, heartbeat
from torchtitan_like.runtime.cores import available_memory
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


class _Place(NamedTuple):
    host: int
    hosts: int
    here: list[int]
    """The ranks on this host."""
    guests: list[int]
    """Those of the host before it, whose files it holds too."""


class HostMemory:
    """All ranks build it together. Ranks count as being on one host if they see the same folder."""

    def __init__(self, memory_folder: str, root: Location, ranks: Ranks) -> None:
        prefix = f"torchtitan_like-{os.geteuid()}-"
        self.folder = Path(memory_folder).absolute() / (prefix + hashlib.sha256(str(root).encode()).hexdigest()[:16])
        self._ranks = ranks
        self._lock: int | None = None
        self._server: PeerServer | None = None
        self._places = _places(ranks.gather(self._enter))  # Only rank 0 has all.
        self.host, hosts, self.here, self.guests = ranks.scatter(self._places)
        self.is_first = ranks.rank == self.here[0]
        if self.is_first:
            for left in set(self.folder.parent.glob(f"{prefix}*")) - {self.folder}:
                folder_locks.remove_if_unlocked(str(left))
            self._server = PeerServer(self.folder) if hosts > 1 else None
        peers = ranks.gather(lambda: self._server and self._server.peer)
        self.peers: list[Peer] = ranks.first(lambda: [peer for peer in peers if peer])

    @property
    def next_host(self) -> Peer | None:
        return self.peers[(self.host + 1) % len(self.peers)] if self.peers else None

    def check_capacity(self, own_bytes: int) -> None:
        """Refuse unless each host can hold two copies of its files: one stays whole while the next is written."""
        sizes = self._ranks.gather(lambda: own_bytes)
        hosts = {place.host: place for place in self._places}
        totals = {host: sum(sizes[rank] for rank in place.here + place.guests) for host, place in hosts.items()}
        needed = 2 * self._ranks.scatter([totals[place.host] for place in self._places])

        def check() -> None:
            taken = sum(file.stat().st_size for file in self.folder.glob("*/*"))
            available = taken + min(shutil.disk_usage(self.folder).free, available_memory())
            if needed > available:
                raise ConfigError(
                    f"checkpoint.memory_interval needs {decimal(needed)} in {self.folder.parent} on "
                    f"{socket.gethostname()}, which has room for {decimal(available)}; enlarge it (in Docker, with "
                    "--shm-size), set checkpoint.memory_folder, or unset checkpoint.memory_interval"
                )

        self._ranks.gather(lambda: check() if self.is_first else None)

    def close(self, release: bool) -> None:
        if self._server:
            self._server.close()
        if release:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
        self._server = self._lock = None

    def _enter(self) -> str:
        """Lock this host's folder, and return the random name that the first rank to arrive gave the host."""
        try:
            self._lock = folder_locks.lock(str(self.folder))
            heartbeat.report(memory=str(self.folder))
            with suppress(FileExistsError):
                os.symlink(secrets.token_hex(8), self.folder / "host")
            return os.readlink(self.folder / "host")
        except OSError as error:
            raise ConfigError(f"checkpoint.memory_folder: cannot use {self.folder.parent}: {error}") from None


def _places(names: list[str]) -> list[_Place]:
    by_name = defaultdict(list)
    for rank, name in enumerate(names):
        by_name[name].append(rank)
    hosts = list(by_name.values())
    places = {
        name: _Place(host, len(hosts), hosts[host], hosts[host - 1] if len(hosts) > 1 else [])
        for host, name in enumerate(by_name)
    }
    return [places[name] for name in names]
