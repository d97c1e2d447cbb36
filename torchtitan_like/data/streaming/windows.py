"""Which files each window of a streamed source has. That depends only on the files' order and sizes, and the seed."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.ordering.order import unpermute
from torchtitan_like.seeding import derive_seed

# Stored runs depend on these numbers.
FIRST_BYTES = 2**22
"""A window has at most so many bytes, or as many as all windows before it, so that step 1 comes soon."""
GROUP_BYTES = 2**14
LEAST_FILE_BYTES = 2**10
VALIDATION_GROUPS = 64
VALIDATION_BYTES = 2**23

Group = tuple[DataFile, ...]
"""One file, or a few tiny ones that are fetched and shuffled as one."""


class Start(NamedTuple):
    """The run, or a branch of it, decides the order from one window on."""

    window: int
    seed: int | None
    width: int
    """The most groups in a window."""
    files: list[DataFile]
    """Those that it adds to the source."""


class Window(NamedTuple):
    groups: list[int]
    """Their numbers."""
    seed: int | None


class Windows:
    """An endless list. No window has files of two epochs."""

    def __init__(self, starts: Sequence[Start], can_share: bool) -> None:
        """Without `can_share`, each file is a group of its own, as files of ready-made tokens must be."""
        added = [list(_groups(start.files, GROUP_BYTES if can_share else 0)) for start in starts]
        self.groups = [group for groups in added for group in groups]
        self.sizes = [sum(file.size for file in group) for group in self.groups]
        self._starts, self._counts = starts, [len(groups) for groups in added]
        self._known: list[Window] = []
        self._coming = self._generate()

    def __getitem__(self, number: int) -> Window:
        self._known += itertools.islice(self._coming, max(0, number + 1 - len(self._known)))
        return self._known[number]

    def groups_of(self, windows: Sequence[int]) -> list[Group]:
        return [self.groups[number] for window in windows for number in self[window].groups]

    def for_validation(self) -> list[int]:
        """Choose a few groups of the files that the run began with, the same for every seed and branch."""
        return sorted(self._take(_shuffled(range(self._counts[0]), 0), VALIDATION_GROUPS, VALIDATION_BYTES))

    def _generate(self) -> Iterator[Window]:
        unread, count, read_bytes, current = deque[int](), 0, 0, self._starts[0]
        for number in itertools.count():
            for start, added in zip(self._starts, self._counts, strict=True):
                if start.window == number:
                    unread = _shuffled([*unread, *range(count, count + added)], _seed(start, "files", number))
                    current, count = start, count + added
            unread = unread or _shuffled(range(count), _seed(current, "files", number))
            windows_left = -(-len(unread) // current.width)
            even_width = -(-len(unread) // windows_left)  # So that an epoch does not end on a narrow window.
            groups = self._take(unread, even_width, max(FIRST_BYTES, read_bytes))
            read_bytes += sum(self.sizes[group] for group in groups)
            yield Window(groups, _seed(current, "window", number))

    def _take(self, unread: deque[int], most: int, most_bytes: int) -> list[int]:
        taken = [unread.popleft()]
        size = self.sizes[taken[0]]
        while unread and len(taken) < most and size + self.sizes[unread[0]] <= most_bytes:
            size += self.sizes[unread[0]]
            taken.append(unread.popleft())
        return taken


def permutation(size: int, seed: int | None) -> np.ndarray:
    """Return a seeded permutation. It is not numpy's, which may change what its generators draw."""
    return np.arange(size) if seed is None else unpermute(np.arange(size), size, seed)


def _seed(start: Start, purpose: str, window: int) -> int | None:
    return None if start.seed is None else derive_seed(start.seed, purpose, window)


def _shuffled(numbers: Sequence[int], seed: int | None) -> deque[int]:
    return deque(np.sort(np.array(numbers, np.int64))[permutation(len(numbers), seed)].tolist())


def _groups(files: Sequence[DataFile], least_bytes: int) -> Iterator[Group]:
    group: list[DataFile] = []
    size = 0
    for file in files:
        group.append(file)
        size += max(file.size, LEAST_FILE_BYTES) if file.size else least_bytes  # A server may not tell the size.
        if size >= least_bytes:
            yield tuple(group)
            group, size = [], 0
    if group:
        yield tuple(group)
