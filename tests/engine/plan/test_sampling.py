"""The planner's sample of the data against the steps that a run makes of it."""

import gzip
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.blend import write_skewed
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import open_samples, write_indexed
from ithaca.engine.data.indexed import IndexedShard
from ithaca.engine.plan import sampling
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.sampling import sample_documents
from ithaca.engine.runtime.batches import Batcher
from ithaca.parallel_state.manager import Group


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    write_skewed(folder / "web", 10**8)
    write_indexed(folder / "books", [np.zeros(length, int) for length in random.integers(20_000, 40_000, 50)])
    write_indexed(folder / "short", [np.zeros(length, int) for length in random.integers(100, 900, 1000)])
    texts = ["word " * count for count in random.integers(20, 400, 600)]
    (folder / "text.jsonl.gz").write_bytes(gzip.compress("\n".join(json.dumps({"text": x}) for x in texts).encode()))
    chats = [[{"role": "user", "content": 3 * x}, {"role": "assistant", "content": x}] for x in texts[:300]]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    prepare = ["prepare", folder / "chats.jsonl", "--tokenizer=bytes", "--output", folder / "prepared/chats"]
    subprocess.run([sys.executable, "-m", "ithaca.tools", *prepare], check=True, capture_output=True)
    return folder


def config_of(folder, train, **data):
    sources = [each | {"path": str(folder / each["path"])} for each in train]
    data = {"train": sources, "seq_len": 4096, "tokenizer": "bytes"} | data
    return config_from_dict({"extends": "llama3.2-1b", "data": data, "train": {"global_batch": 64}})


def batcher(config, ranks=1):
    groups = SimpleNamespace(
        layout=config.parallel.layout(ranks), index=lambda *_: 0, ring=Group(), sp=Group(), tp=Group()
    )
    return Batcher(config, groups)


@pytest.mark.parametrize(
    ("train", "data"),
    [
        ([{"path": "web"}], {}),
        ([{"path": "short"}], {}),
        ([{"path": "short"}], {"pack": True}),
        ([{"path": "short"}], {"pack": True, "document_mask": False}),
        ([{"path": "short", "min_tokens": 700}], {}),
        ([{"path": "short"}, {"path": "books"}], {}),
        ([{"path": "short", "weight": 4}, {"path": "books", "weight": 1}], {}),
        ([{"path": "text.jsonl.gz"}], {}),
        ([{"path": "chats.jsonl"}], {}),
        ([{"path": "prepared/chats"}], {}),
    ],
    ids=str,
)
def test_the_sample_has_the_attention_and_the_targets_of_real_steps(folder, train, data):
    config = config_of(folder, train, **data)
    samples, build = open_samples(config), batcher(config)
    batches = [batch for step in range(6) for batch in build(samples, 64 * step).micro_batches]
    pairs = np.mean([(batch.positions + 1).sum() for batch in batches])
    documents = sample_documents(config)
    planned_pairs = (documents.lengths * (documents.lengths + 1) / 2).sum() / len(documents.samples)
    assert planned_pairs == pytest.approx(pairs, rel=0.08)
    assert documents.target_share == pytest.approx(np.mean([each.target_count for each in batches]) / 4096, rel=0.03)


def test_the_order_of_a_files_records_does_not_bias_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_BYTES", 2**19)
    lengths = np.r_[np.full(20_000, 100), np.full(400, 20_000)]
    for name, order in ("sorted", lengths), ("shuffled", np.random.default_rng(0).permutation(lengths)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": "a" * n}) + "\n" for n in order))
        found = sample_documents(config_of(tmp_path, [{"path": f"{name}.jsonl"}], seq_len=2**15)).lengths
        assert found[found > 101].sum() / found.sum() == pytest.approx(0.8, abs=0.06), name


def test_a_messages_role_is_no_target(tmp_path):
    chat = [{"role": "user", "content": "a" * 200}, {"role": "assistant", "content": "yes"}]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 100)
    config = config_of(tmp_path, [{"path": "chats.jsonl"}])
    (batch, *_) = batcher(config)(open_samples(config), 0).micro_batches
    assert sample_documents(config).target_share == pytest.approx(batch.target_count / 4096, rel=0.1)


def test_the_sample_follows_the_seed_and_reads_little_of_a_large_index(folder, monkeypatch):
    read, bounds = [], IndexedShard.bounds
    monkeypatch.setattr(IndexedShard, "bounds", lambda self, a, b: read.append(b - a) or bounds(self, a, b))
    monkeypatch.setattr(IndexedShard, "tokens", None)
    config = config_of(folder, [{"path": "web"}])
    first = sample_documents(config).lengths.tolist()
    assert sum(read) == sampling.PROBES * sampling.PROBE_TOKENS
    assert sample_documents(config).lengths.tolist() == first
    config.train.seed += 1
    assert sample_documents(config).lengths.tolist() != first


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("missing", None, "matches no file"),
        ("lone.idx", b"", "lone.bin"),
        ("empty.jsonl", b"", "empty"),
        ("broken.jsonl", b'{"text": 3}\n{"te', "no document"),
        ("cut.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "damaged"),
    ],
)
def test_data_that_cannot_be_read_gives_the_worst_case_and_the_reason(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    documents = sample_documents(config_of(tmp_path, [{"path": name}]))
    assert (documents.lengths.tolist(), documents.target_share) == ([4096], 1)
    assert "could not be sampled" in documents.origin and reason in documents.origin


def test_tokens_without_a_target_cost_no_head(folder):
    config = config_of(folder, [{"path": "chats.jsonl"}], seq_len=32768)
    cluster, documents = cluster_for(config, 8, "h100"), sample_documents(config)
    saved = plan_for(config, cluster).seconds["matmuls"] - plan_for(config, cluster, documents).seconds["matmuls"]
    head_flops = 6 * 128256 * 2048 * config.step_tokens / 8
    assert saved == pytest.approx(0.75 * head_flops / 700e12, rel=0.03)


@pytest.mark.parametrize("balance", [False, True])
def test_a_step_waits_for_its_slowest_data_parallel_rank(folder, balance):
    config = config_of(folder, [{"path": "web"}], seq_len=32768, balance=balance)
    plan = plan_for(config, cluster_for(config, 16, "h200"), sample_documents(config))
    assert not (plan.memory.reshard_weights_layers or plan.memory.reshard_gradients_layers)
    samples, dealer, spec = open_samples(config), batcher(config, 16), config.model.spec
    steps = [dealer.deal(samples, range(first, first + 64)) for first in range(0, 1280, 64)]
    flops = np.array([[sum(spec.mixing_flops(samples.lengths(i).tolist()) for i in own) for own in x] for x in steps])
    planned = 1 + plan.seconds["uneven work"] / plan.seconds["attention"]
    assert planned == pytest.approx(flops.max(1).mean() / flops.mean(), rel=0.1)
