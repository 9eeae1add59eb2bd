"""Exports of tuned runs, loaded by PEFT and Transformers, have the loss that the run would have had next."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ithaca.engine.checkpoint import boxes
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.cli import export
from tests.engine.data.chat_helpers import published, read_chats, turns, write_records, write_tokenizer
from tests.engine.runs import column, rank_train, run_config
from tests.oracle import LOSS_TOLERANCE, transformers_model
from tests.ranks import run_ranks

from .test_export import read_whole_model

CHAT = turns("Say yes", "yes", "The sky is", "blue")
MODEL = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
LORA = {"rank": 3, "alpha": 5, "targets": ["q_proj", "v_proj", "o_proj", "down_proj"]}


def train_all(configs):
    for config in configs:
        rank_train(config)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    torch.manual_seed(0)
    transformers_model(run_config(folder, "unused", model=MODEL).model).save_pretrained(folder / "base")
    write_tokenizer(folder / "base")
    chats, pretrained = write_records(folder / "a.jsonl", [{"messages": CHAT}]), {"init": "pretrained"}
    data = {"train": chats, "seq_len": 160, "chat": {"template": published("smollm2")}}
    shared = {
        "model": MODEL | pretrained | {"hf": str(folder / "base")},
        "data": data,
        "train": {"steps": 3, "global_batch": 1, "micro_batch": 1},
        "optimizer": {"lr": 0.02, "warmup_steps": 0},
        "checkpoint": {"every": 2},
        "parallel": {"tp": 2},
    }
    in_bytes = {"model": MODEL, "data": data | {"tokenizer": "bytes", "chat": {}}}
    configs = {
        "lora": run_config(folder, "lora", **shared, lora=LORA),
        "qlora": run_config(folder, "qlora", **shared, lora=LORA | {"quantize": "nf4"}),
        "bytes": run_config(folder, "bytes", **shared | in_bytes, lora=LORA),
    }
    run_ranks(2, train_all, list(configs.values()))
    return folder, configs


def assert_is_the_trained_model(model, exported, tuned, name):
    folder, configs = tuned
    found = read_chats([str(folder / "a.jsonl")], configs[name])
    ids = transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template(CHAT, return_tensors="pt").input_ids
    assert ids[0].tolist() == found.ids.tolist()
    loss = model(ids, labels=torch.where(torch.tensor(found.learned), ids, -100)).loss.item()
    first, _, third = column(folder / name, "loss")
    assert loss == pytest.approx(third, rel=0, abs=LOSS_TOLERANCE) and third < first - 0.1
    ends = transformers.AutoTokenizer.from_pretrained(exported).decode(model.generation_config.eos_token_id)
    assert ends == ("<|endoftext|>" if name == "bytes" else "<|im_end|></s>")


@pytest.mark.parametrize(
    ("name", "reason"), [("lora", "does not stop at token"), ("qlora", "to NF4"), ("bytes", "model.init=random")]
)
def test_peft_loads_the_adapter_and_finds_its_base(tuned, name, reason, tmp_path, capsys):
    import peft

    export(tuned[0] / name / "checkpoints/step-000002", tmp_path, "peft", None)
    assert reason in capsys.readouterr().err
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert_is_the_trained_model(model, tmp_path, tuned, name)
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(model).keys()


@pytest.mark.parametrize("name", ["lora", "qlora", "bytes"])
def test_the_merged_model_is_the_trained_one(tuned, name, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 5000)
    for format in ("hf", "megatron"):
        export(tuned[0] / name / "checkpoints/step-000002", tmp_path / format, format, None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_is_the_trained_model(model, tmp_path / "hf", tuned, name)
    from_megatron = read_whole_model(tmp_path / "megatron", tuned[1][name].model.model_dump())
    torch.testing.assert_close(from_megatron, load_file(tmp_path / "hf/model.safetensors"), rtol=0, atol=0)


def test_the_data_may_be_gone_but_the_base_must_be_the_same(tuned, tmp_path):
    folder, configs = tuned
    kept = shutil.copytree(folder, tmp_path / "kept")
    try:
        (folder / "a.jsonl").unlink()
        export(folder / "lora", tmp_path / "peft", "peft", None)
        assert len(transformers.GenerationConfig.from_pretrained(tmp_path / "peft").eos_token_id) == 2
        transformers_model(configs["lora"].model).save_pretrained(folder / "base")
        for format in ("hf", "peft"):
            with pytest.raises(Refusal, match=r"trained on other weights than model\.hf"):
                export(folder / "lora", tmp_path / "other", format, None)
    finally:
        shutil.copytree(kept, folder, dirs_exist_ok=True)
