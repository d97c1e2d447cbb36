"""`MemoryCopies`: checkpoints in host memory that outlives the ranks, each file also on the next host.

Two folders take turns, and their files are overwritten in place, since fresh memory is several times as slow.
Nothing marks a copy as complete but its checksums. A token beside the checkpoints says which copies are this run's.
"""

import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from torchtitan_like.checkpoint.catalog import MEMORY_TOKEN, invalidate_memory_copies
from torchtitan_like.checkpoint.hosts import HostMemory
from torchtitan_like.checkpoint.manifest import MANIFEST, DamagedError, File, SavedState, file_name, parse_manifest
from torchtitan_like.checkpoint.peers import Peer, SpreadFolder, allocate_file
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_together
from torchtitan_like.checkpoint.tensor_file import lay_out, raw_bytes
from torchtitan_like.checkpoint.writer import Staged, Writer
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location, StoreError
from torchtitan_like.runtime.threads import on_threads, usable_threads

_SEGMENT = 2**24


class MemoryCopies:
    """All ranks call each method together, except `wait` and `close`."""

    def __init__(self, memory_folder: str, root: Location, ranks: Ranks, steps: int) -> None:
        self.memory, self._root, self._ranks = HostMemory(memory_folder, root, ranks), root, ranks
        self.writer, self._steps = Writer(ranks), steps
        token_file = root / MEMORY_TOKEN
        self._token = ranks.first(lambda: token_file.read().hex() if token_file.size() == 8 else "")
        self._turn = 0  # The folder that the next copy goes to.
        self._mapped: dict[Path, tuple[int, Tensor]] = {}
        self._sending: threading.Thread | None = None
        self.guard = Dispensable("Copying the state to memory")

    def newest(self, is_wanted: Callable[[SavedState], bool]) -> SavedCheckpoint | None:
        """Open the newest copy whose files are all whole on some host. Return None if that copy is not wanted."""
        found = sorted({each for own in self._ranks.gather(self._manifests) for each in own}, reverse=True)
        for number in range(self._ranks.first(lambda: len(found))):
            _, turn, text = self._ranks.first(lambda: found[number])  # noqa: B023
            manifest = parse_manifest(text)
            if manifest.run.step >= self._steps or not is_wanted(manifest.run):
                return None
            try:
                saved = self._open(self._folder(turn), text, manifest.files, manifest.run)
            except DamagedError as error:
                notice(f"The copy of step {manifest.run.step} in memory is not used: {error}.")
            else:
                self._turn = 1 - turn
                return saved
        return None

    def start_afresh(self) -> None:
        """Invalidate every copy so far, on whichever host it lies."""
        self.wait()
        self._token, self._mapped = self._ranks.first(self._new_token), {}
        if self.memory.is_first:
            for folder in self.memory.folder.glob("*-[01]"):
                if folder not in map(self._folder, (0, 1)):
                    shutil.rmtree(folder, ignore_errors=True)

    def copy(self, snapshot: Staged, run: SavedState) -> None:
        """Write a copy, and send it to the next host while training goes on.

        After an error the previous copy remains.
        """
        self.wait()
        mine, folder = self.writer.share(snapshot), self._folder(self._turn)
        files = [file for file in self._ranks.gather(lambda: self._fill(folder, mine)) if file]
        self._ranks.first(lambda: self._commit(folder, run, files))
        self._turn = 1 - self._turn
        if peer := self.memory.next_host:
            names = [file_name(self._ranks.rank)] if mine else []
            if self._ranks.rank == 0:
                names.append(MANIFEST)
            self._sending = threading.Thread(target=self._send, args=(peer, folder, names), daemon=True)
            self._sending.start()

    def wait(self) -> None:
        if self._sending:
            self._sending.join()
            self._sending = None

    def close(self, release: bool) -> None:
        self._mapped = {}
        self.memory.close(release)

    def _folder(self, turn: int) -> Path:
        return self.memory.folder / f"{self._token}-{turn}"

    def _new_token(self) -> str:
        token = secrets.token_bytes(8)
        invalidate_memory_copies(self._root)
        with self.guard:
            (self._root / MEMORY_TOKEN).write(token)
        return token.hex()

    def _manifests(self) -> list[tuple[int, int, bytes]]:
        if not self.memory.is_first:
            return []
        found = []
        for turn in (0, 1):
            with suppress(OSError, DamagedError, ValueError):
                text = (self._folder(turn) / MANIFEST).read_bytes()
                found.append((parse_manifest(text).run.step, turn, text))
        return found

    def _open(self, folder: Path, text: bytes, files: list[File], run: SavedState) -> SavedCheckpoint:
        memory, ranks = self.memory, self._ranks
        names = {path.name for path in folder.glob("*")}
        share = [file for file in files if file.name in names][memory.here.index(ranks.rank) :: len(memory.here)]
        whole = ranks.gather(lambda: [(file.name, memory.host) for file in share if _is_whole(folder, file)])

        def holders() -> dict[str, list[int]]:
            hosts = defaultdict(list)
            for name, host in (pair for pairs in whole for pair in pairs):
                hosts[name].append(host)
            for file in files:
                if file.name not in hosts:
                    raise DamagedError(f"no host has {file.name} whole")
            return hosts

        away = {
            name: memory.peers[hosts[0]] for name, hosts in ranks.first(holders).items() if memory.host not in hosts
        }
        if run.frozen:
            open_together(self._root / run.frozen.folder, ranks)
        return SavedCheckpoint(Location(SpreadFolder(folder, {MANIFEST: text, **away}), f"step-{run.step}"), self._root)

    def _fill(self, folder: Path, tensors: dict[str, Tensor]) -> File | None:
        path, (header, ordered) = folder / file_name(self._ranks.rank), lay_out(tensors)
        try:
            if self.memory.is_first and path not in self._mapped:  # Another layout's files.
                current = {MANIFEST, *map(file_name, self.memory.here + self.memory.guests)}
                for stale in [file for file in folder.glob("*") if file.name not in current]:
                    stale.unlink()
            if not tensors:
                return None
            allocate_file(path, size := len(header) + sum(tensor.nbytes for tensor in ordered))
            inode, whole = self._mapped.get(path, (None, torch.empty(0)))
            if (inode, len(whole)) != (path.stat().st_ino, size):
                whole = torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8, device="cpu")
                self._mapped[path] = path.stat().st_ino, whole
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from None
        start, *parts = whole.split([len(header), *(tensor.nbytes for tensor in ordered)])
        raw_bytes(start)[:] = header
        with on_threads(usable_threads()):
            for part, tensor in zip(parts, ordered, strict=True):
                part.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return File(name=path.name, size=size, sha256=_checksum(whole))

    def _commit(self, folder: Path, run: SavedState, files: list[File]) -> None:
        (Location.at(folder) / MANIFEST).write(self.writer.manifest(run, files).to_bytes())

    def _send(self, peer: Peer, folder: Path, names: list[str]) -> None:
        with self.guard:
            for name in names:
                peer.send(f"{folder.name}/{name}", folder / name)


def _checksum(whole: Tensor) -> str:
    """Hash with xxh3 on several threads, since SHA-256 would take several times as long as the copy."""
    with ThreadPoolExecutor(usable_threads()) as pool:
        digests = pool.map(xxhash.xxh3_128_digest, map(raw_bytes, whole.split(_SEGMENT)))
        return "xxh3:" + xxhash.xxh3_128_hexdigest(b"".join(digests))


def _is_whole(folder: Path, file: File) -> bool:
    path = folder / file.name
    with suppress(OSError):
        if path.stat().st_size == file.size:
            return _checksum(torch.from_file(str(path), size=file.size, dtype=torch.uint8, device="cpu")) == file.sha256
    return False
