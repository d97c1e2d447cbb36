import itertools

from hypothesis import given
from hypothesis import strategies as st

from torchtitan_like import ParallelDims
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.parallel.pipeline_rules import balance


@given(st.lists(st.integers(1, 9), min_size=2, max_size=7), st.integers(2, 4), st.integers(0, 9), st.integers(0, 20))
def test_no_split_has_a_faster_slowest_stage_than_the_balanced_one(costs, stages, first, last):
    def slowest(counts):
        ends = [0, *itertools.accumulate(counts)]
        totals = [sum(costs[start:end]) for start, end in itertools.pairwise(ends)]
        return max(totals[0] + first, *totals, totals[-1] + last)

    splits = [
        c for c in itertools.product(range(len(costs) + 1), repeat=stages) if sum(c) == len(costs) and all(c[1:-1])
    ]
    counts = balance(costs, stages, first, last)
    assert tuple(counts) in splits and slowest(counts) == min(map(slowest, splits))


@given(st.integers(1, 8), st.integers(1, 5))
def test_context_ranks_cover_the_sequence_and_do_equal_causal_work(size, length):
    splits = [SequenceSplit(rank, size, balanced=True) for rank in range(size)]
    positions = [[p for chunk in split.ranges(2 * size * length) for p in chunk] for split in splits]
    assert sorted(itertools.chain(*positions)) == list(range(2 * size * length))
    assert len({sum(own) for own in positions}) == 1


def test_data_ranks_follow_the_mesh_when_it_is_not_square():
    ranks = [ParallelDims(dp_replicate=2, dp_shard=3, tp=2, rank=rank) for rank in range(12)]
    assert [dims.index("batch") for dims in ranks] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert [dims.index("dp_replicate") for dims in ranks] == [0] * 6 + [1] * 6
