"""Files in other hosts' memory: sending one there, and reading parts of it back. Only ranks of the job get in."""

import io
import json
import mmap
import os
import re
import secrets
import socket
import socketserver
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from fsspec import AbstractFileSystem

_NAME = re.compile(r"[0-9a-f]+-[01]/(rank-[0-9]+\.safetensors|manifest\.json)")
_TIMEOUT = 600  # Seconds.


class Peer(NamedTuple):
    address: tuple[str, int]
    secret: bytes

    def send(self, name: str, file: Path) -> None:
        with file.open("rb") as source, self.connect() as connection:
            _ask(connection, "put", name, 0, os.fstat(source.fileno()).st_size)
            connection.sendfile(source)
            if not connection.recv(1):
                raise ConnectionError(f"{self.address[0]} did not take {name}; it may be out of memory")

    def connect(self) -> socket.socket:
        connection = socket.create_connection(self.address, _TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self.secret)
        return connection


def _ask(connection: socket.socket, *request: Any) -> None:
    connection.sendall(json.dumps(request).encode().ljust(256))


def _receive(connection: socket.socket, target: Any) -> None:
    """Receive straight into `target`. Few calls are made, since each takes the interpreter's lock from training."""
    with memoryview(target) as view:
        done = 0
        while done < len(view):
            if not (count := connection.recv_into(view[done:], 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other host has hung up")
            done += count


def allocate_file(file: Path, size: int) -> None:
    """Claim all of a file's pages now, since touching one for which there is no memory would kill the process."""
    file.parent.mkdir(exist_ok=True)
    with file.open("ab") as opened:
        if os.fstat(opened.fileno()).st_size != size:
            opened.truncate(0)
            try:
                os.posix_fallocate(opened.fileno(), 0, size)
            except OSError:
                opened.truncate(0)
                raise


class PeerServer(socketserver.ThreadingTCPServer):
    """Serves this host's copies to the other hosts. One rank of each host runs it, at the address that gloo uses."""

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, folder: Path) -> None:
        interface = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0], [])
        own = [each.address for each in interface if each.family in (socket.AF_INET, socket.AF_INET6)]
        self.address_family, *_, address = socket.getaddrinfo(own[0] if own else socket.gethostname(), 0)[0]
        super().__init__(address, socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        self.folder, self.peer = folder, Peer(self.socket.getsockname()[:2], secrets.token_bytes(32))
        threading.Thread(target=self.serve_forever, name="memory", daemon=True).start()

    def finish_request(self, connection: Any, client_address: Any) -> None:
        with suppress(OSError, ValueError):
            _receive(connection, secret := bytearray(32))
            while secrets.compare_digest(secret, self.peer.secret):
                _receive(connection, request := bytearray(256))
                verb, name, start, size = json.loads(request)
                if not _NAME.fullmatch(name):
                    return
                if verb == "put":
                    allocate_file(self.folder / name, size)
                with (self.folder / name).open("r+b") as file:
                    if verb == "put":
                        with mmap.mmap(file.fileno(), size) as target:
                            _receive(connection, target)
                        connection.sendall(b".")
                    elif connection.sendfile(file, start, size) != size:
                        return

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _RemoteFile(io.RawIOBase):
    def __init__(self, peer: Peer, name: str) -> None:
        self._connection, self._name, self._position = peer.connect(), name, 0

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        if size := len(target):
            _ask(self._connection, "get", self._name, self._position, size)
            _receive(self._connection, target)
            self._position += size
        return size

    def close(self) -> None:
        self._connection.close()
        super().close()


class SpreadFolder(AbstractFileSystem):
    """Shows a copy in memory as a checkpoint's folder. `files` gives bytes or another host for those not here."""

    cachable = False

    def __init__(self, folder: Path, files: Mapping[str, bytes | Peer]) -> None:
        super().__init__()
        self._folder, self._files = folder, files

    def unstrip_protocol(self, name: str) -> str:
        return f"{name} in memory"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Only the manifest is asked for its size."""
        return {"type": "file", "size": len(self._files[os.path.basename(path)])}

    def open(self, path: str, *_: Any, **__: Any) -> Any:
        name = os.path.basename(path)
        if isinstance(source := self._files.get(name), Peer):
            return _RemoteFile(source, f"{self._folder.name}/{name}")
        return (self._folder / name).open("rb") if source is None else io.BytesIO(source)
