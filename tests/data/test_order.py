from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from torchtitan_like.config.training import BatchSizeChange, Training
from torchtitan_like.data.ordering.mix import Mix
from torchtitan_like.data.ordering.order import Order, Steps, permute, visit

weights = st.lists(st.integers(0, 100) | st.floats(0.01, 1), min_size=1, max_size=9).filter(any)


@given(st.integers(1, 600), st.integers(0, 2**63))
def test_an_epoch_visits_every_sample_once(size, seed):
    for epoch in (0, 3):
        assert sorted(visit(epoch * size + place, size, 0, seed) for place in range(size)) == list(range(size))


def test_each_epoch_seed_and_source_has_its_own_order():
    cases = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    orders = {tuple(visit(epoch * 50 + i, 50, source, seed) for i in range(50)) for epoch, source, seed in cases}
    assert len(orders) == len(cases)


def test_the_order_is_the_one_that_saved_runs_were_trained_on():
    assert [visit(place, 10, 0, seed=0) for place in range(10)] == [7, 9, 1, 2, 3, 6, 8, 0, 5, 4]


def test_the_permutation_favours_no_place_and_keeps_no_neighbours():
    pairs = Counter((permute(0, 12, key), permute(1, 12, key)) for key in range(6600))
    chi_squared = sum((count - 50) ** 2 / 50 for count in pairs.values())
    assert len(pairs) == 132 and chi_squared < 190  # The 99.9th percentile for 131 degrees of freedom.


def test_a_huge_corpus_needs_no_table():
    values = {permute(place, 10**15, key=1) for place in range(1000)}
    assert len(values) == 1000 and {value * 10 // 10**15 for value in values} == set(range(10))


@given(weights, st.sampled_from([0, 10**12]))
def test_every_source_stays_within_a_sample_of_its_share(weights, start):
    mix, exact = Mix(weights), [Fraction(str(weight)) for weight in weights]
    shares = [float(weight / sum(exact)) for weight in exact]
    counts = mix.counts(start)
    ahead = [float(count - start * weight / sum(exact)) for count, weight in zip(counts, exact, strict=True)]
    for index in range(start, start + 2200):  # Over several of the blocks that are each computed afresh.
        source, count = mix.at(index)
        assert count == counts[source]
        counts[source] += 1
        ahead = [lead + (each == source) - shares[each] for each, lead in enumerate(ahead)]
        assert max(map(abs, ahead)) < 1
    assert counts == Mix(weights).counts(start + 2200)


def test_new_weights_hold_from_their_first_sample_and_each_source_goes_on_where_it_was():
    order = Order([(0, [3, 1, 0]), (40, [0, 1, 1])])
    turns = [order.at(index) for index in range(100)]
    assert Counter(source for source, _ in turns[:40]) == {0: 30, 1: 10}
    assert Counter(source for source, _ in turns[40:]) == {1: 30, 2: 30}
    assert [count for source, count in turns if source == 1] == list(range(40))
    assert order.counts(100) == [30, 40, 30]


@given(st.sets(st.integers(1, 20), max_size=8))
def test_skipped_batches_are_left_out_and_the_rest_move_up(skips):
    plain, skipping = (Steps(Training(global_batch_size=3), steps) for steps in ([], list(skips)))
    kept = [batch for batch in range(1, 30) if batch not in skips]
    assert [skipping.samples(step) for step in range(1, len(kept) + 1)] == [plain.samples(batch) for batch in kept]


def test_a_ramp_takes_the_samples_in_order_without_gaps():
    ramp = [BatchSizeChange(step=3, global_batch_size=5)]
    steps = Steps(Training(global_batch_size=2, batch_size_schedule=ramp), [])
    assert [steps.samples(step) for step in range(1, 5)] == [range(2), range(2, 4), range(4, 9), range(9, 14)]
