from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.data import Sample, open_samples
from ithaca.engine.data.indexed import IndexedShard
from ithaca.engine.plan.flops import token_flops
from ithaca.engine.runtime.batches import Batcher
from ithaca.models.batch import NO_TARGET
from ithaca.parallel_state.manager import ProcessGroupManager
from tests.engine.runs import column, rank_train, run_config, stored, write_corpus
from tests.oracle import LOSS_TOLERANCE, assert_same, loud_weights, make_config, reference, run_ithaca, uneven_samples
from tests.ranks import run_ranks

ALONE = ProcessGroupManager.alone(torch.device("cpu"))


def batcher_of(config, ranks, rank=0):
    """One data-parallel rank's, without its process."""
    layout = config.parallel.layout(ranks)
    return Batcher(
        config, SimpleNamespace(layout=layout, index=lambda *_: rank, ring=ALONE.ring, sp=ALONE.sp, tp=ALONE.tp)
    )


def test_prompts_and_padding_are_no_targets_and_padding_is_no_work():
    learned = np.repeat([False, True] * 3 + [False], [6, 3, 4, 1, 11, 7, 9])
    chats = Sample(np.arange(41), np.array([9, 14, 32]), learned)
    config = make_config(data={"seq_len": 40}, train={"global_batch": 4})
    batch = Batcher(config, ALONE)([None, chats, chats, chats], 1, count=3)
    assert batch.sample_indices == [[1, 2], [3]]
    full, half = batch.micro_batches
    assert full.targets[full.targets != NO_TARGET].tolist() == 2 * np.flatnonzero(learned).tolist()
    assert (half.target_count, len(half.tokens)) == (11, 80)
    assert full.positions[40:71].tolist() == [*range(9), *range(5), *range(17)]
    pairs, features = 3 * 2 * (45 + 15 + 153), config.model.num_attention_heads * config.model.head_size
    assert batch.flops == 3 * 31 * token_flops(config.model.spec, None) + 12 * pairs * features
    assert Batcher(config, ALONE)([], 0, count=0).flops == 0


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 14), st.integers(1, 3), st.integers(0, 99), st.booleans())
def test_each_sample_goes_to_one_rank(ranks, batch, micro_batch, seed, balance):
    config = make_config(data={"balance": balance}, train={"global_batch": batch, "micro_batch": micro_batch})
    samples, count = uneven_samples(config, seed), batch - seed % 2
    steps = [batcher_of(config, ranks, rank)(samples, batch, count) for rank in range(ranks)]
    assert sorted(i for step in steps for rows in step.sample_indices for i in rows) == [*range(batch, batch + count)]
    assert sum(step.flops for step in steps) == Batcher(config, ALONE)(samples, batch, count).flops


@pytest.mark.parametrize(("balance", "seq_len", "dealt"), [(True, 32, True), ("auto", 32, False), ("auto", 256, True)])
def test_long_documents_go_to_different_ranks(balance, seq_len, dealt):
    config = make_config(data={"balance": balance, "seq_len": seq_len}, train={"global_batch": 4})
    long, short = (Sample(np.zeros(seq_len + 1, int), np.arange(n, seq_len, n)) for n in (seq_len, 4))
    parts = batcher_of(config, 2).deal([short, short, long, long], range(4))
    assert parts == ([[2, 0], [3, 1]] if dealt else [[0, 1], [2, 3]])


@pytest.mark.parametrize("pack", [False, True])
def test_dealing_reads_no_other_rank_s_tokens(tmp_path, monkeypatch, pack):
    config = run_config(tmp_path, "run", data={"balance": True, "pack": pack}, train={"global_batch": 16})
    samples, read, tokens = open_samples(config), [], IndexedShard.tokens
    monkeypatch.setattr(IndexedShard, "tokens", lambda shard, a, b: read.append(b - a) or tokens(shard, a, b))
    batcher_of(config, 4)(samples, 0)
    assert 0 < sum(read) <= 4 * 33


@pytest.mark.parametrize(("ranks", "batch"), [(20, 80), (20, 53), (9, 9)])
def test_from_a_bucket_neighbours_deal_together_and_each_sample_is_trained_once(ranks, batch):
    config = make_config(data={"balance": True, "train": "s3://b/c"}, train={"global_batch": batch})
    everyone, asked = uneven_samples(config), set()

    class Source:
        def __getitem__(self, i):
            asked.add(i)
            return everyone[i]

    dealt = []
    for rank in range(ranks):
        asked.clear()
        dealt.append([i for row in batcher_of(config, ranks, rank)(Source(), 0).sample_indices for i in row])
        assert len(asked) <= 8 * -(-batch // ranks)
    flat = [i for own in dealt for i in own]
    assert sorted(flat) == [*range(batch)] and (flat != sorted(flat)) == (batch > ranks)


def test_dealing_leaves_the_result_unchanged():
    config = make_config(data={"balance": True}, train={"steps": 1, "global_batch": 7})
    weights, samples = loud_weights(config), uneven_samples(config)
    assert batcher_of(config, 2).deal(samples, range(7)) != [[0, 1, 2, 3], [4, 5, 6]]
    assert_same(run_ithaca(2, config, weights, samples), reference(config, weights, samples))


def train_each(configs):
    for config in configs:
        rank_train(config)


def test_a_shuffled_blend_resumed_on_three_layouts_is_the_unbroken_run(tmp_path):
    web, books = write_corpus(tmp_path / "web", 12, 1), write_corpus(tmp_path / "books", 30, 2)
    train = [{"path": web, "weight": 0.7}, {"path": books, "weight": 0.3, "min_tokens": 20}]
    data = {"train": train, "shuffle": True, "balance": True, "skip_samples": [[9, 11]]}

    def configs(name, **sections):
        sections |= {"train": {"steps": 6}, "optimizer": {"eps": 1e-5}}
        return [run_config(tmp_path, f"{name}{pack}", data=data | {"pack": pack}, **sections) for pack in (False, True)]

    run_ranks(1, train_each, configs("unbroken"))
    legs = {2: {}, 4: {"sp": 2}, 6: {"tp": 2}}
    resumes = [configs("resumed", parallel=parallel, run={"stop_at_step": stop}) for stop, parallel in legs.items()]
    run_ranks(2, train_each, [config for both in resumes for config in both], timeout_s=300)
    for pack in False, True:
        unbroken, resumed = tmp_path / f"unbroken{pack}", tmp_path / f"resumed{pack}"
        assert column(resumed, "targets") == column(unbroken, "targets")
        assert column(resumed, "loss") == pytest.approx(column(unbroken, "loss"), abs=LOSS_TOLERANCE, rel=0)
        assert stored(resumed)[1]["data"] == stored(unbroken)[1]["data"]
