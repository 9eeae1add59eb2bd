"""Which documents a source gives to training and to validation."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.data import long_documents, open_for_evaluation, open_validation, validation
from ithaca.parallel_state.errors import Refusal

from .helpers import config, counting, heads, numbered, opened, targets


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(long_documents, "RUN_SEQUENCES", 2)
    monkeypatch.setattr(long_documents, "RUNS_A_SCAN", 2)


def all_targets(samples):
    return [token for sample in samples for token in targets(sample)]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 15), max_size=8), min_size=3, max_size=3),
    st.sampled_from([0.01, 0.3, 0.5, 0.99]),
    st.sampled_from([None, 2, 9]),
    st.booleans(),
)
def test_training_and_validation_share_out_whole_documents(
    tmp_path_factory, short_runs, lengths, share, min_tokens, pack
):
    folder, documents = tmp_path_factory.mktemp("shared"), []
    for shard, sizes in enumerate([[9, *lengths[0]], lengths[1], [*lengths[2], 12]]):
        documents += numbered(folder / f"s{shard}", sizes, base=1000 * shard)
    cut, total = len(documents) - 1, sum(map(len, documents))
    while cut > 1 and sum(map(len, documents[:cut])) > total * (1 - share):
        cut -= 1
    train, held = ([d for d in part if len(d) >= (min_tokens or 1)] for part in (documents[:cut], documents[cut:]))
    entry, options = {"path": str(folder), "min_tokens": min_tokens}, {"valid_share": share, "seq_len": 5, "pack": pack}
    (validated,), samples = open_validation(config(entry, **options)).values(), opened(entry, **options)
    assert sorted(all_targets(validated)) == [token for document in held for token in document[1:]]
    assert all(len(sample.tokens) == 6 for sample in validated)
    stream = [token for document in train for token in document]
    assert f"{len(stream)} tokens" in samples.describe(1)[0]
    for i in range(count := (len(stream) - 1) // 5 + 2):
        assert set(targets(samples[i])) <= set(stream)
        if not pack:
            assert samples[i].tokens.tolist() == stream[i % (count - 2) * 5 :][:6]


def test_long_documents_are_a_source_of_their_own(tmp_path):
    documents = numbered(tmp_path / "c", [3, 20, 0, 4, 13, 12])
    whole, long = (
        {"path": str(tmp_path / "c"), "weight": 1},
        {"path": str(tmp_path / "c"), "weight": 1, "min_tokens": 13},
    )
    samples = opened([whole, long], opened(whole).state(2), new_stage=True)
    assert heads(samples, 0, 6) == [16, 3, 24, 11, 32, 19]
    assert [(span.document, span.start, span.stop) for span in samples.documents(5)] == [(1, 16, 20), (4, 0, 5)]
    assert samples[5].tokens.tolist() == documents[1][16:] + documents[4][:5]
    assert "c (min_tokens=13): 33 tokens, 2 documents, 50%" in samples.describe(6)[1]
    with pytest.raises(Refusal, match="no document of min_tokens=21"):
        opened(long | {"min_tokens": 21})


def test_a_run_s_config_keeps_the_limit(tmp_path):
    given = load_config("tiny", ["data.train=[{path: a, min_tokens: 8K}]", "data.valid=[{path: b, min_tokens: 9}]"])
    (tmp_path / "config.yaml").write_text(dump_config(given))
    data = load_config(str(tmp_path / "config.yaml")).data
    assert [entry.min_tokens for entry in data.train + data.valid] == [8192, 9]


def test_validation_sources_by_name(tmp_path):
    train, short = str(counting(tmp_path / "train", 50)), str(tmp_path / "short")
    numbered(short, [3])
    assert open_validation(config(train)) == {}
    assert [len(samples) for samples in open_for_evaluation(config(train)).values()] == [7]
    found = open_for_evaluation(config(train, valid=[short, train], valid_share=0.2, shuffle=True))
    assert list(found) == [short, train, f"{train} (held out)"]
    assert all_targets(found[short]) == [1, 2] and all_targets(found[f"{train} (held out)"]) == [*range(41, 50)]
    assert all_targets(found[train]) == [token for token in range(50) if token % 10]


def test_token_files_of_two_splits_are_refused_unless_a_run_of_format_1_has_them(tmp_path, monkeypatch):
    counting(tmp_path / "train", 50), counting(tmp_path / "val", 50, 50)
    with pytest.raises(Refusal, match=r"val\.bin is held-out data by its name"):
        opened(str(tmp_path))
    with monkeypatch.context() as earlier:
        earlier.setattr("ithaca.engine.data.sources.not_for_training", lambda files: None)
        state = opened(str(tmp_path)).state(1)
    del state["validation"], state["sources"][0]["reading"]  # Format 1 has neither.
    assert opened(str(tmp_path), state).first == 1


def test_a_folder_does_not_take_validation_data_into_training(tmp_path):
    a, b, folder = str(counting(tmp_path / "a", 50)), str(counting(tmp_path / "b", 50, 50)), str(tmp_path)
    for train, options in (
        (folder, {"valid": f"{tmp_path}/./b"}),
        (a, {"valid": folder}),
        ([folder, a], {"valid_share": 0.2}),  # The folder's held-out documents are all in b.
    ):
        with pytest.raises(Refusal, match=r"data\.train has too\. Leave that file out"):
            open_validation(config(train, **options), opened(train, **options).sources)
    state = opened(folder).state(1)
    del state["validation"]  # Format 1 has none, and its runs go on.
    (found,) = open_validation(config(folder, valid=b), opened(folder, state, valid=b).sources).values()
    assert "data.train has too" in found.notes[-1]
    for train, options, warned in (
        ([a, b], {"valid": b}, True),
        ([a, {"path": a, "min_tokens": 5}, b], {"valid_share": 0.2}, False),
        ([(a, 1), (b, 0)], {"valid": b}, False),
    ):
        found = open_validation(config(train, **options), opened(train, **options).sources)
        assert any("data.train has too" in line for source in found.values() for line in source.notes) == warned


def test_evaluation_on_packed_training_data_packs_only_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "PACKED_TRAINING_TOKENS", 20)
    settings = config(counting(tmp_path / "a", 50), seq_len=9, pack=True)
    (start,) = open_for_evaluation(settings).values()
    assert all_targets(start) == [*range(1, 10), *range(11, 20)] and "first 20 tokens" in start.notes[0]
    settings.eval.samples = "all"
    assert [len(source) for source in open_for_evaluation(settings).values()] == [5]


def test_what_cannot_be_validated_is_refused(tmp_path):
    train, one = str(counting(tmp_path / "train", 50)), str(tmp_path / "one")
    numbered(one, [1])
    for options, message in (
        ({"valid": str(tmp_path / "none")}, r"data\.valid: .*none matches no file"),
        ({"valid": {"path": train, "weight": 1}}, "has a weight"),
        ({"valid": one}, "one has no document of two tokens"),
    ):
        with pytest.raises(Refusal, match=message):
            open_validation(config(train, **options))
    with pytest.raises(Refusal, match=r"valid_share=0\.1 holds out whole documents.*too few"):
        opened(one, valid_share=0.1)
    with pytest.raises(Refusal, match=r"has changed.*data\.valid_share"):
        opened(train, opened(train).state(1), valid_share=0.1)
