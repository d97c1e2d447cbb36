"""A start, a save and a resume on 1,024 and 16,384 ranks, simulated in one process with the real code."""

import cProfile
import pickle
import pstats
import tracemalloc
from collections import Counter, defaultdict
from contextlib import contextmanager

import pytest
import torch

from torchtitan_like.checkpoint.reader import _overlaps
from torchtitan_like.checkpoint.writer import Block, merge_offers, offer, plan_writing
from torchtitan_like.data.listing.once import once_per_launch
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.tools.plan.fake import fake_world

FEW, MANY, SHARDS, LAYERS = 1024, 16_384, 128, 8


class Simulated(Ranks):
    """Messages only go up the tree here, so the ranks can run one after another, from the last."""

    def __init__(self, rank, size, mail, peers):
        self.rank, self.size, self.mail, self.peers = rank, size, mail, peers

    def _send(self, value, rank):
        self.mail[self.rank] = pickle.dumps(value)
        self.peers.update([self.rank, rank])

    def _receive(self, rank):
        return pickle.loads(self.mail.pop(rank))

    def _down(self, value):
        return value


@contextmanager
def cost(found):
    """Time is counted in calls, which repeat."""
    tracemalloc.start()
    with cProfile.Profile() as profile:
        yield
    found.update({"rank 0's calls": pstats.Stats(profile).total_calls, "its bytes": tracemalloc.get_traced_memory()[1]})
    tracemalloc.stop()


def blocks_of(rank):
    """HSDP: each layer's weight, and its optimizer's count of steps, which all ranks have."""
    weight, count = Block("F32", (8 * SHARDS, 64), (rank % SHARDS * 8, 0), (8, 64)), Block("F32", (), (), ())
    return {f"{layer}.{name}": block for layer in range(LAYERS) for name, block in [("w", weight), ("step", count)]}


def save_and_resume(size):
    mail, peers, found = {}, Counter(), {}

    def take_part(rank):
        return Simulated(rank, size, mail, peers).reduce(lambda: offer(rank, 0, blocks_of(rank)), merge_offers)

    for rank in reversed(range(1, size)):
        take_part(rank)
    with cost(found):
        plan = plan_writing(take_part(0), size)
    opened = defaultdict(set)
    for rank in range(0, size, 61):
        for key, block in blocks_of(rank).items():
            grid = plan.grids[plan.tensors[key].grid]
            opened[rank] |= {writer for writer, *_ in _overlaps(grid, block.offsets, block.sizes)}
    assert max(peers.values()) <= 9  # A rank's sockets.
    assert max(map(len, opened.values())) <= 9  # The files that it opens.
    assert sum(map(bool, plan.keys_by_rank)) <= 8 * SHARDS + 1
    return found


def start(size):
    found, dims = {}, ParallelDims(dp_replicate=size // SHARDS // 4, dp_shard=SHARDS, tp=4)
    with fake_world(size), cost(found):
        dims.connect(torch.device("cpu"))
    return found


@pytest.mark.parametrize("work", [start, save_and_resume])
def test_no_cost_grows_faster_than_the_ranks(work):
    few, many = work(FEW), work(MANY)
    assert max(many[name] / few[name] for name in few) < 1.25 * MANY / FEW, (few, many)


def test_a_launch_asks_the_hub_once_and_the_next_does_without_it(tmp_path, monkeypatch):
    requests = []

    def unreachable(retry):
        raise RunError("no network")

    monkeypatch.setenv("WORLD_SIZE", str(MANY))
    for _ in range(FEW):  # After the first, all ranks take the same way.
        assert once_per_launch(tmp_path, "it", "key", lambda retry: requests.append(retry) or "files") == "files"
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert (len(requests), once_per_launch(tmp_path, "it", "key", unreachable)) == (1, "files")
