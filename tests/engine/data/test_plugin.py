"""A plugin's data source, compared with token files that hold the same documents."""

import json
import pickle
import random
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch.distributed as dist
from pydantic import create_model

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.data import DataSource, open_for_evaluation, open_samples, open_validation, write_indexed
from ithaca.engine.job.team import Team
from ithaca.models import register
from ithaca.parallel_state.errors import Refusal
from tests.ranks import run_ranks
from tests.tiny_hf import make_tokenizer, write_records

from .helpers import config, counting, opened, targets

world = {"shift": 0, "calls": 0}  # What a source depends on besides its keys.


def numbers(index, longest=20):
    draw = random.Random(index)
    return [draw.randrange(200) for _ in range(draw.randrange(longest))]


@register("test_numbers")
class Numbers(DataSource):
    count: int = 100
    longest: int = 20
    name: str | None = None

    @cached_property
    def unpicklable(self):
        return lambda: None

    def __len__(self):
        return self.count

    def document(self, index, encode):
        world["calls"] += bool(self.unpicklable)
        return [number + world["shift"] * (index == 50) for number in numbers(index, self.longest)]


@register("test_measured")
class Measured(Numbers):
    def document_lengths(self):
        return [len(numbers(index, self.longest)) for index in range(self.count)]


@register("test_sums")
class Sums(DataSource):
    masked: bool = False

    def __len__(self):
        return 10

    def document(self, index, encode):
        if not self.masked:
            return encode(f"{index}+1={index + 1}")
        prompt, answer = encode(f"{index}+1=", eos=False), encode(str(index + 1), bos=False)
        return prompt + answer, [False] * len(prompt) + [True] * len(answer)


@register("test_faulty")
class Faulty(DataSource):
    fault: str

    def __len__(self):
        return 0 if self.fault == "empty" else 40

    def document_lengths(self):
        return {"lengths": [4] * 40, "few_lengths": [3]}.get(self.fault)

    def document(self, index, encode):
        if self.fault == "raises":
            return [1 // (7 - index)]
        if self.fault == "encodes":
            return encode("text")
        if self.fault == "rank":
            return [1, 2, dist.get_rank() * (index == 5)]
        faults = {"random": [1, 2, random.randrange(10**6)], "large": [1, 2**24], "negative": [-1], "floats": [1.5]}
        return (faults | {"text": "abc", "mask": ([1, 2], [True])}).get(self.fault, [1, 2, 3])


@register("test_keyless")
class Keyless(DataSource):
    pass


@register("test_nullable")
class Nullable(DataSource):
    limit: int | None = 5


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world.update(shift=0, calls=0)


def contents(samples, indices):
    return [
        (sample.tokens.tolist(), sample.document_starts.tolist(), targets(sample))
        for sample in map(samples.__getitem__, indices)
    ]


@pytest.mark.parametrize("kind", ["test_numbers", "test_measured"])
@pytest.mark.parametrize("pack", [False, True])
def test_it_gives_the_samples_of_token_files_with_its_documents(kind, pack):
    write_indexed("same", map(numbers, range(100)))
    counting("other", 300)

    def everything(entry):
        blend = [entry | {"weight": 2}, entry | {"weight": 1, "min_tokens": 15}, ("other", 1)]
        settings = config(blend, shuffle=True, pack=pack, valid_share=0.2, valid=[entry | {"min_tokens": 18}])
        samples = open_samples(settings)
        valid = open_validation(settings, samples.sources).values()
        spans = [(span.document, span.start, span.stop) for i in range(50) for span in samples.documents(i)]
        return contents(samples, range(400)), spans, [contents(each, range(len(each))) for each in valid]

    assert everything({"type": kind}) == everything({"path": "same"})


def test_text_gets_the_tokens_of_raw_text_and_keeps_them_at_a_resume():
    make_tokenizer("tok")
    write_records("same.jsonl", *({"text": f"{index}+1={index + 1}"} for index in range(10)))
    settings = {"tokenizer": "tok", "bos": "<|im_end|>"}
    own, text = opened({"type": "test_sums"}, **settings), opened("same.jsonl", **settings)
    assert contents(own, range(9)) == contents(text, range(9))
    assert own.sources.document_ends == text.sources.document_ends
    resumed = opened({"type": "test_sums"}, own.state(3), tokenizer="tok")
    assert contents(resumed, range(3, 9)) == contents(text, range(3, 9))


@pytest.mark.parametrize("pack", [False, True])
def test_only_the_tokens_that_it_marks_are_learned(pack):
    (samples,) = open_for_evaluation(
        config({"type": "test_sums", "masked": True}, tokenizer="bytes", pack=pack)
    ).values()
    learned = [token for i in range(len(samples)) for token in targets(samples[i])]
    assert learned == [token for index in range(10) for token in (*str(index + 1).encode(), 256)]


@pytest.mark.parametrize("kind", ["test_numbers", "test_measured"])
def test_a_resume_has_the_same_samples_unless_the_source_has_changed(kind):
    entry, other = {"type": kind, "weight": 1}, (counting("other", 300), 1)
    first = opened([entry, other], shuffle=True)
    state, expected = first.state(30), contents(first, range(30, 60))
    assert contents(opened([other, entry], state, shuffle=True), range(30, 60)) == expected
    changed = entry | {"longest": 21}
    with pytest.raises(Refusal, match=re.escape(f"{kind}[longest=21] has changed since the checkpoint")):
        opened([changed, other], state, shuffle=True)
    lines = opened([entry | {"weight": 0}, changed, other], state, shuffle=True).describe(60)
    assert f"{kind}[longest=21]: new to this run, and read from its start" in lines


def test_one_changed_document_is_refused_under_the_run_and_at_a_resume():
    samples = opened({"type": "test_numbers"})
    world["shift"] = 1
    with pytest.raises(Refusal, match="test_numbers: document 50 differs from one call to the next"):
        contents(samples, range(100))
    with pytest.raises(Refusal, match="test_numbers has changed since the checkpoint"):
        opened({"type": "test_numbers"}, samples.state(1))


def test_with_lengths_a_start_reads_few_documents_and_a_resume_compares_the_keys():
    samples = opened({"type": "test_measured", "count": 5000})
    assert world["calls"] == 64
    with pytest.raises(Refusal, match="has changed since the checkpoint"):
        opened({"type": "test_measured", "count": 5000, "name": "other"}, samples.state(1))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("empty", " is empty"),
        ("raises", r": document 7 cannot be read: .*test_plugin.py, line \d+: ZeroDivisionError"),
        ("random", ": document 39 differs from one call to the next"),
        ("large", ": document 0 has token id 16777216 at token 1, outside .* set model.vocab_size=16777217"),
        ("negative", ": document 0 has token id -1"),
        ("floats", r": document 0 .*\[1.5\] is not a list of whole numbers"),
        ("text", ": document 0 .*'abc' is not a list of whole numbers"),
        ("mask", ": document 0 .*2 ids, and needs as many bools"),
        ("lengths", r": document 0 .*3 ids, but document_lengths\(\) gave 4"),
        ("few_lengths", ": it cannot be opened: .*must give 40 numbers"),
        ("encodes", ": .*set data.tokenizer"),
    ],
)
def test_a_fault_is_refused_at_the_start_by_name(fault, expected):
    with pytest.raises(Refusal, match=re.escape(f'test_faulty[fault="{fault}"]') + expected):
        opened({"type": "test_faulty", "fault": fault})


def test_a_class_that_lacks_a_method_is_refused():
    with pytest.raises(Refusal, match=r"test_keyless: .* has no __len__"):
        opened({"type": "test_keyless"})


def test_megatrons_order_is_refused_before_a_document_is_read():
    with pytest.raises(Refusal, match="megatron_order cannot work with the plugin's source test_numbers"):
        opened({"type": "test_numbers"}, shuffle=True, megatron_order=True)
    assert not world["calls"]


def compare_ranks():
    team = Team(dist.group.WORLD)
    open_samples(config({"type": "test_numbers"}), team=team)
    with pytest.raises(Refusal) as refusal:
        open_samples(config({"type": "test_faulty", "fault": "rank"}), team=team)
    return str(refusal.value)


def test_all_ranks_refuse_a_source_that_differs_between_them():
    for message in run_ranks(2, compare_ranks):
        assert message.startswith('test_faulty[fault="rank"] gives other documents on rank 1 than on rank 0')


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{type: test_numbers, count: many}", r"data.train\[0\].count must be a whole number"),
        ("{type: test_numbers, cuont: 3}", "did you mean data.train.count"),
        ("{type: test_numbers, masked: true}", "masked has no effect with type=test_numbers"),
        ("{path: a, count: 3}", "count has no effect with type=files"),
        ("{type: test_faulty}", "needs fault"),
        ("{weight: 1}", "needs path"),
        ("{type: absent, digits: 3}", "type='absent' is not one of files, .*--plugin"),
    ],
)
def test_its_keys_are_checked(entry, expected):
    with pytest.raises(Refusal, match=expected):
        load_config("tiny", [f"data.train=[{entry}]"])


def test_a_config_keeps_its_keys_and_files_are_stored_as_ever():
    settings = load_config("tiny", ["data.train=[{type: Test_Numbers, count: 1e2}, python-stdlib]"])
    common = {"weight": None, "min_tokens": None}
    own = {"type": "test_numbers", **common, "count": 100, "longest": 20, "name": None}
    assert json.dumps(settings.model_dump(mode="json")["data"]["train"]) == json.dumps(
        [own, {"path": "python-stdlib", **common}]
    )


@pytest.mark.parametrize("entry", ["{type: test_keyless}", "{type: test_nullable, limit: null}"])
def test_a_dump_loads_to_the_same_entry(entry):
    settings = load_config("tiny", [f"data.train={entry}"])
    Path("dump.yaml").write_text(dump_config(settings))
    assert load_config("dump.yaml").data.train == settings.data.train


@register("test_loosely_typed")
class LooselyTyped(DataSource):
    anything: Any = None
    names: set[str] = set()
    nested: dict[str, list[frozenset[str]]] = {}


@pytest.mark.parametrize("text", ["1e3", "09", "+.5", "tRue", "None"])
def test_text_stays_text_in_a_dump_where_a_number_would_do_too(text):
    settings = load_config("tiny", [f"data.train={{type: test_loosely_typed, anything: '{text}'}}"])
    Path("dump.yaml").write_text(dump_config(settings))
    assert load_config("dump.yaml").data.train[0].anything == text


def test_a_set_is_dumped_and_named_in_one_order_by_every_process():
    letters = list("abcdefghijklmnop")
    settings = config({"type": "test_loosely_typed", "names": letters, "nested": {"a": [letters]}})
    (dumped,) = settings.model_dump(mode="json")["data"]["train"]
    assert (dumped["names"], dumped["nested"]) == (letters, {"a": [letters]})
    assert settings.data.train[0].data_name().count(json.dumps(letters)) == 2
    settings.log = create_model("WithSet", __base__=type(settings.log), names=(set[str], set(letters)))()
    assert settings.model_dump(mode="json", serialize_as_any=True)["log"]["names"] == letters


def test_files_that_have_a_plugins_name_are_another_source():
    samples = opened([{"type": "test_numbers"}, counting("test_numbers", 500, base=1000)])
    assert {bool(samples[i].tokens.min() >= 1000) for i in range(20)} == {False, True}


def test_what_a_source_opens_stays_out_of_the_config():
    open_samples(settings := config({"type": "test_numbers"}))
    assert np.array_equal(
        open_samples(pickle.loads(pickle.dumps(settings)))[0].tokens, open_samples(settings)[0].tokens
    )


def test_declaring_a_source_imports_no_torch():
    code = (
        "import sys; from ithaca.engine.data import DataSource; from ithaca.models import register; print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
