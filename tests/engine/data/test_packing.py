from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.data import open_validation, packing
from ithaca.parallel_state.errors import Refusal

from .chat_helpers import turns, write_records
from .helpers import config, numbered, opened, targets


@pytest.fixture
def small_groups(monkeypatch):
    """Units of 64 tokens, in groups of 8 samples or more."""
    monkeypatch.setattr(packing, "GROUP_SAMPLES", 8)
    monkeypatch.setattr(packing, "GROUP_UNITS", 2)
    monkeypatch.setattr(packing.Order, "unit_tokens", 64)


@pytest.fixture
def skewed(tmp_path):
    """Its path, and all its targets."""
    documents = numbered(tmp_path / "c", [(i * i * 7) % 23 if i % 20 else 75 for i in range(160)])
    return tmp_path / "c", [token for document in documents for token in document[1:]]


def taken(samples, start, stop):
    return [token for i in range(start, stop) for token in targets(samples[i])]


def epoch_end(samples, start, count):
    while count > 0:
        count, start = count - len(targets(samples[start])), start + 1
    return start


@settings(max_examples=40)
@given(st.lists(st.integers(0, 12) | st.integers(0, 90), min_size=1, max_size=60), st.integers(1, 20), st.booleans())
def test_an_epoch_has_each_target_once_and_cuts_only_long_documents(tmp_path_factory, lengths, seq_len, shuffle):
    prefix = tmp_path_factory.getbasetemp() / "packed"
    documents = numbered(prefix, [*lengths, 2])
    wanted = [token for document in documents for token in document[1:]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "GROUP_SAMPLES", 4)
        patch.setattr(packing, "GROUP_UNITS", 1)
        patch.setattr(packing.Order, "unit_tokens", 16)
        samples, found, i = opened(prefix, seq_len=seq_len, shuffle=shuffle, pack=True), [], 0
        while len(found) < len(wanted):
            sample, spans = samples[i], samples.documents(i)
            ids = [token for span in spans for token in documents[span.document][span.start : span.stop]]
            assert sample.tokens[: len(ids)].tolist() == ids and len(sample.tokens) == seq_len + 1
            assert samples.lengths(i).tolist() == [span.stop - span.start for span in spans]
            for span in spans:
                assert span.stop - span.start == min(len(documents[span.document]) - span.start, seq_len + 1)
                assert span.start % seq_len == 0
            found, i = found + targets(sample), i + 1
    assert sorted(found) == wanted


@given(st.lists(st.integers(1, 30), max_size=60))
def test_best_fit_opens_no_more_bins_than_a_plain_search(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        rooms.append(30 - length if room is None else rooms.pop(rooms.index(room)) - length)
    loads = np.bincount(packing.best_fit(np.array(lengths, np.int64), 30), lengths)
    assert sorted(30 - loads) == sorted(rooms)


def test_there_is_little_padding(tmp_path):
    numbered(tmp_path / "c", np.random.default_rng(0).lognormal(4, 1.2, 3000).astype(int))
    samples = open_validation(config([], valid=str(tmp_path / "c"), seq_len=1024, pack=True))[str(tmp_path / "c")]
    assert sum(samples.lengths(i).sum() for i in range(len(samples))) > 0.99 * 1025 * len(samples)


def test_resumes_skips_and_a_changed_blend(small_groups, skewed, tmp_path):
    prefix, wanted = skewed
    options = {"seq_len": 16, "shuffle": True, "pack": True}
    plain = opened(prefix, **options)
    first = epoch_end(plain, 0, len(wanted))
    one, two = taken(plain, 0, first), taken(plain, first, epoch_end(plain, first, len(wanted)))
    assert sorted(one) == sorted(two) == wanted != one != two
    numbered(tmp_path / "d", [5] * 40, base=10_000)
    train, options["skip_samples"] = [prefix, tmp_path / "d"], [(20, 50)]
    samples = unbroken = opened(train, **options)
    for stop in 3, 20, 21, 170:
        samples = opened(train, samples.state(stop), **options)
    assert samples.state(200) == unbroken.state(200)
    samples = opened([(prefix, 1), (tmp_path / "d", 3)], samples.state(170), **options)
    assert taken(samples, 0, 170) == taken(unbroken, 0, 170)  # looking back too
    numbers = [plain[i].tokens.tolist() for i in range(260)]
    own = [numbers.index(tokens, 60) for i in range(150, 230) if (tokens := samples[i].tokens.tolist())[0] < 10_000]
    assert len(own) > 30 and [numbers[own[-1] - k] for k in range(len(own))] == [numbers[i] for i in own[::-1]]
    with pytest.raises(Refusal, match=r"data\.pack is false.*new stage"):
        opened(train, samples.state(200), **options | {"pack": False})


@pytest.mark.parametrize("shuffle", [False, True])
def test_stages_change_packing_length_and_seed_without_going_back(small_groups, tmp_path, shuffle):
    numbered(tmp_path / "c", [3, 5, 8] * 512)  # no document crosses a unit's end
    state, seen = None, Counter()
    for seed, (seq_len, pack) in enumerate([(8, False), (16, True), (16, True), (32, True), (16, False), (16, True)]):
        options = {"seq_len": seq_len, "pack": pack, "shuffle": shuffle, "seed": seed}
        stage = opened(tmp_path / "c", state, new_stage=bool(state), **options)
        assert any("passes over" in line for line in stage.describe(11)) == (seed not in (0, 2))
        seen.update(taken(stage, 0, 4) + taken(resumed := opened(tmp_path / "c", stage.state(4), **options), 4, 11))
        state = resumed.state(11)
    assert len(seen) > 700 and max(seen.values()) == 1


def test_documents_without_a_target_are_refused(tmp_path):
    for lengths in [1, 1], [1, 0, 1, 0], [1, 0, 1]:
        numbered(tmp_path / "c", lengths)
        with pytest.raises(Refusal, match="no document of two tokens"):
            opened(tmp_path / "c", pack=True)[0]


def test_a_few_conversations_make_one_sample(tmp_path):
    chats = [("Say yes", "yes"), ("Sky?", "Blue"), ("One", "1", "Two", "2")]
    path = write_records(tmp_path / "chat.jsonl", [{"messages": turns(*chat)} for chat in chats])
    options = {"tokenizer": "bytes", "seq_len": 512, "shuffle": True}
    samples = opened(path, **options)
    sample, spans = samples[10**9], samples.documents(0)
    assert [(span.file, span.document, span.start) for span in spans] == [(path, line, 0) for line in (1, 2, 3)]
    edges = [0, *sample.document_starts]
    assert np.diff(edges).tolist() == [span.stop for span in spans] and not sample.learned[edges[-1] :].any()
    answers = [sample.tokens[a:b][sample.learned[a:b]] for a, b in pairwise(edges)]
    assert [bytes(ids[ids < 256].tolist()).replace(b"\n", b"") for ids in answers] == [b"yes", b"Blue", b"12"]
    assert "5.00 epochs" in samples.describe(5)[0]
    assert targets(opened(path, samples.state(3), **options)[3]) == targets(sample)
    (validated,) = open_validation(config([], valid=path, **options))[path]
    assert targets(validated) == targets(sample)
    (held,) = open_validation(config(path, valid_share=0.1, **options))[path]
    assert targets(opened(path, valid_share=0.1, **options)[0]) + targets(held) == targets(sample)
    with pytest.raises(Refusal, match=r"chat\.jsonl holds conversations.*data\.document_mask"):
        opened(path, document_mask=False, **options)
