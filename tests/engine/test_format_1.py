"""Runs that commit 0a2b543 stored keep the tokens and targets that they began with, whatever the defaults are now."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.export.export import export
from ithaca.engine.weights.inheritance import inherit
from ithaca.parallel_state.errors import Refusal
from tests.engine.runs import rank_train, stored
from tests.oracle import LOSS_TOLERANCE
from tests.ranks import run_ranks
from tests.tiny_hf import load_model

STORED = Path(__file__).with_name("format_1_text")  # its make.py says what each run is
RUNS = ["text", "prepared", "chats", "adapters"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def rank_resume(source, stops):
    for stop in stops:
        rank_train(load_config(source, [f"run.stop_at_step={stop}"]))


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("source", ["{}.yaml", "{}/config.yaml"], ids=["first command", "stored config"])
@pytest.mark.parametrize("run", RUNS)
def test_it_resumes_with_the_same_tokens_and_then_again(run, source):
    run_ranks(1, rank_resume, source.format(run), [4, "null"])
    for row, unbroken in zip(rows(f"{run}/metrics.jsonl"), rows(f"unbroken/{run}.jsonl"), strict=True):
        for key in "step", "tokens", "targets", "lr":
            assert row[key] == unbroken[key], key
        for key in {"loss", "valid_loss"} & unbroken.keys():
            assert row[key] == pytest.approx(unbroken[key], abs=LOSS_TOLERANCE, rel=0), key
    assert_exports(run, step=6)


@pytest.mark.parametrize("run", RUNS)
def test_it_exports_as_it_was_stored(run):
    assert_exports(run, step=2)


@pytest.mark.parametrize("run", ["text", "prepared"])
def test_a_tokenizer_that_has_changed_since_is_not_used(run):
    shutil.copytree("model", "original")
    content = json.loads(Path("model/tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    Path("model/tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(Refusal, match=r"has changed.*--tokenizer"):
        export(Path(run), Path("out"), "hf", None, note=print)
    export(Path(run), Path("out"), "hf", None, note=print, tokenizer="original")
    assert transformers.AutoTokenizer.from_pretrained("out").vocab["a"] == vocabulary["e"]
    stage = [f"model.init={run}", "run.dir=stage"]
    if run == "text":
        with pytest.raises(Refusal, match=r"has changed.*data\.tokenizer"):
            inherit(load_config("text.yaml", stage))
    assert inherit(load_config(f"{run}.yaml", [*stage, "data.tokenizer=original"])).config.tokenizer.name == "original"


def test_a_new_run_on_its_prepared_data_does_not_forget_a_tokenizer_that_is_out_of_reach(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("model").rename("moved")
    keys = ["data.train=corpus", "data.tokenizer=null", "model.vocab_size=512", "model.num_hidden_layers=1"]
    keys += ["data.seq_len=32", "train.steps=1", "train.device=cpu", "train.compile=false", "run.dir=new"]
    run_ranks(1, rank_train, load_config("tiny", keys))
    for named in None, "bytes":
        with pytest.raises(Refusal, match="needs the run's tokenizer"):
            export(Path("new"), Path("out"), "hf", None, note=print, tokenizer=named)
    export(Path("new"), Path("out"), "hf", None, note=print, tokenizer="moved")
    exported, original = map(transformers.AutoTokenizer.from_pretrained, ["out", "moved"])
    assert exported.vocab == original.vocab


def test_a_tokenizer_that_has_moved_keeps_the_runs_boundary_tokens():
    Path("model").rename("moved")
    config = inherit(load_config("text/config.yaml", ["data.tokenizer=moved"]), weights="text").config
    assert (config.data.bos, config.data.eos) == ("none", "<|im_end|>")


def test_its_adapters_keep_their_base_and_find_it_from_another_folder(monkeypatch):
    run_ranks(1, rank_train, load_config("text.yaml", ["checkpoint.every=1", "checkpoint.keep=1"]))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert export(Path("../adapters"), Path("out"), "hf", None, note=print, tokenizer="../model").step == 2


def assert_exports(run, step):
    assert export(Path(run), Path("out"), "hf", None, note=print).step == step
    config, tensors = load_config(f"{run}.yaml"), stored(run)[0]
    name = "model.layers.0.self_attn.q_proj"
    if config.lora.rank:
        base = load_model("model").state_dict() if run == "chats" else weights_of("text")
        update = tensors[f"weights/{name}.lora_B.weight"] @ tensors[f"weights/{name}.lora_A.weight"]
        expected = base[f"{name}.weight"] + config.lora.alpha / config.lora.rank * update
    else:
        expected = weights_of(run)[f"{name}.weight"]
    torch.testing.assert_close(load_model("out").state_dict()[f"{name}.weight"], expected)
    exported, original = map(transformers.AutoTokenizer.from_pretrained, ["out", "model"])
    assert exported.encode("dark sea", add_special_tokens=False) == original.encode(
        "dark sea", add_special_tokens=False
    )


def weights_of(run):
    return {key.removeprefix("weights/"): tensor for key, tensor in stored(run)[0].items()}
