import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ithaca.engine.data import open_samples, open_validation
from ithaca.parallel_state.errors import Refusal

from .helpers import config, numbered, targets


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("megatron"), np.random.default_rng(0)
    for k, name in enumerate("abc"):
        numbered(folder / name, rng.integers(0, 20, 30 + 10 * k), base=1000 * k)
    return [str(folder / name) for name in "abc"]


def ours(train, steps=20, **options):
    settings = config(train, **{"shuffle": True, "seed": 1234, "megatron_order": True} | options)
    settings.train.steps = steps  # of 8 samples
    return settings


def theirs(prefixes, weights, split, cache):
    """The training and validation sets, as Megatron-LM's pretrain_gpt.py builds them."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    settings = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=8,
        blend=(prefixes, weights),
        split=split,
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(vocab_size=2**24, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.distributed.get_rank", lambda: 0)  # its blend asks, even without a process group
        return BlendedMegatronDatasetBuilder(GPTDataset, [160, 4, 0], lambda: True, settings).build()[:2]


@pytest.mark.parametrize(
    ("count", "weights", "split", "share"),
    [(1, None, "1,0,0", 0), (1, None, "85,15,0", 0.15), (3, [0.5, 0.2, 0.3], "9,1,0", 0.1), (2, None, "1,0,0", 0)],
)
def test_the_samples_are_megatrons(prefixes, tmp_path, count, weights, split, share):
    expected, valid = theirs(prefixes[:count], weights, split, tmp_path)
    train = list(zip(prefixes, weights, strict=True)) if weights else prefixes[:count]
    samples = open_samples(ours(train, valid_share=share))
    for i in range(len(expected)):
        tokens, spans = samples[i].tokens.tolist(), samples.documents(i)
        assert (tokens[:-1], tokens[1:]) == (expected[i]["tokens"].tolist(), expected[i]["labels"].tolist())
        assert samples[i].document_starts.tolist() == np.cumsum([s.stop - s.start for s in spans])[:-1].tolist()
    assert samples[len(expected)].tokens.tolist() == samples[0].tokens.tolist()
    assert ("starts again" in samples.describe(160)[-1]) == (len(expected) < 160)
    if share:
        held = [
            t for source in open_validation(ours(train, valid_share=share)).values() for s in source for t in targets(s)
        ]
        parts = getattr(valid, "datasets", [valid])
        assert held == [token for part in parts for i in part.indices for token in part.dataset[i][1:].tolist()]


def test_a_resume_keeps_the_order_even_if_the_run_grows(prefixes):
    train, skip = [(prefixes[0], 1), (prefixes[1], 3), (prefixes[2], 0)], {"skip_samples": [(30, 40)]}
    unbroken = open_samples(ours(train))
    state = open_samples(ours(train, **skip)).state(16)
    resumed = open_samples(ours(train, steps=50, **skip), state)
    assert [resumed[i].tokens.tolist() for i in range(16, 100)] == [
        unbroken[i].tokens.tolist() for i in [*range(16, 30), *range(40, 110)]
    ]
    assert [line.split(", ")[2] for line in unbroken.describe(160)[:3]] == [f"{n}% of the samples" for n in (25, 75, 0)]
    for changed, new_stage, message in (
        (ours([(prefixes[0], 1), (prefixes[1], 1), (prefixes[2], 0)]), False, "has changed.*the weights"),
        (ours(train, megatron_order=False), False, r"data\.megatron_order is false"),
        (ours(train), True, "init_keep"),
    ):
        with pytest.raises(Refusal, match=message):
            open_samples(changed, state, new_stage=new_stage)


def test_what_megatron_cannot_do_is_refused(prefixes, tmp_path, monkeypatch):
    (tmp_path / "raw.txt").write_text("some plain text")
    for settings, message in (
        (ours(prefixes, pack=True), r"data\.pack"),
        (ours(prefixes, shuffle=False), r"data\.shuffle"),
        (ours({"path": prefixes[0], "min_tokens": 4}), "min_tokens"),
        (ours(tmp_path / "raw.txt", tokenizer="bytes"), r"needs \.bin/\.idx"),
        (ours(prefixes, steps=10**10), "over the limit"),
    ):
        with pytest.raises(Refusal, match=message):
            open_samples(settings)
    monkeypatch.setitem(sys.modules, "megatron.core.datasets", None)
    with pytest.raises(Refusal, match="pip install"):
        open_samples(ours(prefixes))
