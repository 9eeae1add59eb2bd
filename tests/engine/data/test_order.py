from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.data import blend
from ithaca.engine.data.blend import SizeBlend, WeightedBlend, exact_shares
from ithaca.engine.data.order import Order, Walk
from ithaca.engine.data.permutation import Permutation
from ithaca.engine.data.position import SourcePosition, enter_stage


@settings(max_examples=30)
@given(st.integers(1, 700), st.integers(0, 2**63 - 1))
def test_a_permutation_is_one_for_ints_and_arrays_alike(size, seed):
    permutation = Permutation(size, seed)
    assert [permutation[i] for i in range(size)] == permutation.between(0, size).tolist()
    assert sorted(permutation.between(0, size)) == list(range(size))


def test_every_arrangement_is_about_as_likely():
    counts = Counter(tuple(map(Permutation(3, seed).__getitem__, range(3))) for seed in range(900))
    assert len(counts) == 6 and all(110 < count < 190 for count in counts.values())


@settings(max_examples=25)
@given(st.integers(1, 300), st.sampled_from([1, 3, 64, 1000, 2**17, 10**9 + 7]), st.integers(0, 10**9))
def test_an_epoch_has_each_window_once(count, seq_len, spare):
    walk = Walk(Order(count * seq_len + 1 + spare % seq_len, seq_len, True, 1, 0))
    assert sorted(walk.window(count + i) for i in range(count)) == list(range(count))


def test_a_step_draws_from_all_over_a_large_source():
    walk = Walk(Order(10**11, 8192, True, 0, 0))
    places = np.array([walk.window(i) for i in range(1000)]) / walk.order.windows
    assert np.histogram(places, 10, (0, 1))[0].min() > 60
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.1


@pytest.mark.parametrize("lengths", [(2**17, 2**20, 2**18), (2**20, 2**19, 2**20)])
def test_stages_of_other_lengths_and_seeds_repeat_nothing(lengths):
    order, position, used = Order(2**35, lengths[0], True, 0, 0), 0, np.zeros(2**18, int)
    for seed, seq_len in enumerate(lengths):
        source = SourcePosition(path="a", fingerprint="a", order=order, position=position)
        enter_stage(source, seq_len, seed, packed=False)
        order, start = source.order, source.position
        assert 0 <= start * seq_len - position * lengths[max(seed - 1, 0)] < 2**35 / 32
        walk, position, cells = Walk(order), start + 9000, seq_len // 2**17
        for window in map(walk.window, range(start, position)):
            used[window * cells : (window + 1) * cells] += 1
    assert used.max() == 1


def check_blend(mixer, start, turns):
    """Follow the picks one by one, yielding the counts after each."""
    counts = mixer.counts(start)
    for turn in range(start, start + turns):
        source, drawn = mixer.pick(turn)
        assert drawn == counts[source]
        counts[source] += 1
        yield turn + 1, counts
    assert counts == mixer.counts(start + turns)


weights = st.integers(1, 30) | st.floats(0.5, 30) | st.sampled_from([0.999, 100.0, 1 / 3])


@settings(max_examples=120)
@given(st.lists(weights, min_size=1, max_size=12), st.just(0) | st.integers(0, 10**15))
def test_weighted_counts_stay_within_one_of_their_share(weights, start):
    shares = exact_shares(weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blend, "MIN_BLOCK", 1)  # many edges
        mixer = WeightedBlend(shares)
    for turns, counts in check_blend(mixer, start, 300):
        assert sum(counts) == turns
        for count, share in zip(counts, shares, strict=True):
            assert abs(count * share.denominator - turns * share.numerator) < share.denominator


@settings(max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=9), st.integers(0, 10**9))
def test_unweighted_sources_end_their_epochs_together(sizes, epoch):
    mixer = SizeBlend(sizes)
    assert mixer.counts(epoch * sum(sizes)) == [epoch * size for size in sizes]
    for turns, counts in check_blend(mixer, epoch * sum(sizes), sum(sizes)):
        assert all(abs(c * sum(sizes) - turns * s) <= 2 * sum(sizes) for c, s in zip(counts, sizes, strict=True))
    assert counts == [(epoch + 1) * size for size in sizes]


@pytest.mark.parametrize("size", [2**21, 2**21 + 1, 3_000_017, 2**27 - 5])
@pytest.mark.parametrize("seq_len", [1, 16, 64])
def test_rounds_of_equal_units_start_where_counting_every_unit_says(size, seq_len):
    walk = Walk(order := Order(size, seq_len, True, 3, 0))
    for epoch in range(3):
        units = order.permutation(order.units, epoch).between(0, order.units)
        heads = [np.minimum(edge * order.unit_tokens // seq_len, order.windows) for edge in (units, units + 1)]
        before, each = np.r_[0, np.cumsum(heads[1] - heads[0])], -(-order.units // 32)
        for first in range(0, order.units + each, each):
            taken = walk.beyond(epoch, first * order.unit_tokens) - epoch * order.windows
            assert taken == before[min(first, order.units)]
