"""Loaded with no arguments, an export computes as its run did."""

import errno
import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from tokenizers import pre_tokenizers

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.checkpoint.pins import pins_of
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.config.model import ModelConfig
from ithaca.engine.export.weights import ExportedWeights
from ithaca.engine.job.team import Team
from ithaca.engine.watch.divergence import LossMonitor
from ithaca.engine.weights.base import Base
from ithaca.engine.weights.base_identity import identify_base
from ithaca.engine.weights.megatron_architecture import stored_architecture
from ithaca.engine.weights.megatron_arguments import command_line
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.cli import export
from tests.tiny_hf import make_model, make_tokenizer

from .helpers import Store, cut, files_under, store_for
from .oracles import (
    SIZES,
    TOKENS,
    gpt_model,
    load_in_megatron,
    megatron_logits,
    random_weights,
    reference_logits,
    save_run,
)
from .test_export import LLAMA3, MODELS, YARN, assert_same_logits, megatron  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("one_rank"),
]
LLAMA, SEQ_LEN = SIZES | {"model_type": "llama"}, TOKENS.shape[1]


@pytest.mark.parametrize(
    "scaling",
    [None, LLAMA3, {"rope_type": "yarn", "factor": 2.0}, {"rope_type": "dynamic", "factor": 3.0}],
    ids=lambda scaling: str(scaling and scaling["rope_type"]),
)
def test_the_trained_length_is_declared_and_changes_no_logit(tmp_path, scaling):
    model = LLAMA | {"max_position_embeddings": 8} | ({"rope_scaling": scaling} if scaling else {})
    save_run(tmp_path / "run", model, {"seq_len": SEQ_LEN})
    export(tmp_path / "run", tmp_path / "hf", "hf", None)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert exported.config.max_position_embeddings == SEQ_LEN
    expected = reference_logits(model, random_weights(model))
    for length in (6, 12, SEQ_LEN):
        assert_same_logits(exported(TOKENS[:, :length]).logits, expected[:, :length])


@pytest.mark.parametrize(
    "scaling", [{"rope_type": "dynamic", "factor": 3.0}, YARN | {"attention_factor": 0.9}], ids=str
)
def test_megatron_computes_dynamic_rope_and_an_attention_factor(megatron, tmp_path, scaling):  # noqa: F811
    model = LLAMA | {"max_position_embeddings": 8, "rope_scaling": scaling}
    save_run(tmp_path / "run", model, {"seq_len": SEQ_LEN})
    export(tmp_path / "run", tmp_path / "out", "megatron", None)
    expected = reference_logits(model, random_weights(model))
    assert_same_logits(megatron_logits(load_in_megatron(tmp_path / "out")), expected)


def test_megatron_lms_way_in_with_norms_like_transformer_engines(megatron, tmp_path, monkeypatch):  # noqa: F811
    from megatron.core import dist_checkpointing

    save_run(tmp_path / "run", model := MODELS["qwen3"])
    export(tmp_path / "run", out := tmp_path / "out", "megatron", None)
    expected = reference_logits(model, random_weights(model))
    monkeypatch.setattr(torch.nn.RMSNorm, "get_extra_state", lambda _: torch.empty(0, dtype=torch.uint8))
    monkeypatch.setattr(torch.nn.RMSNorm, "set_extra_state", lambda *_: None)
    gpt = gpt_model(json.loads((out / "gpt_model.json").read_text()))
    for layer in gpt.decoder.layers:  # In Transformer Engine these two are parts of the linears.
        layer.input_layernorm.__class__ = layer.pre_mlp_layernorm.__class__ = WithoutExtraState
    folder = out / (out / "latest_checkpointed_iteration.txt").read_text()
    state = dist_checkpointing.load({"model": gpt.sharded_state_dict()}, str(folder), strict="raise_all")
    gpt.load_state_dict(state["model"])
    assert_same_logits(megatron_logits(gpt), expected)
    assert (folder.name, state["checkpoint_version"], state["args"].tensor_model_parallel_size) == ("release", 3, 1)

    flags = (out / "megatron_lm_flags.txt").read_text().split()
    assert {"--norm-epsilon=0.01", "--rotary-base=500", "--window-size=4,0", "--disable-bias-linear"} < set(flags)
    assert command_line({"add_bias_linear": True, "rotary_base": 500.5}) == "--use-checkpoint-args\n"
    stated = stored_architecture(out)
    assert ModelConfig(**stated) == ModelConfig(**model)
    (folder / "gpt_model.json").unlink()
    assert stored_architecture(out) | {"vocab_size": 263} == stated


class WithoutExtraState(torch.nn.RMSNorm):
    get_extra_state, set_extra_state = torch.nn.Module.get_extra_state, torch.nn.Module.set_extra_state


def test_a_qwen2_keeps_its_family_only_with_qwens_rules(tmp_path):
    vocabulary = {token: number for number, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "12"])}
    qwen = transformers.Qwen2Tokenizer(vocabulary, [("1", "2")])
    qwen.save_pretrained(tmp_path / "qwen")
    text, tokenizers = "e\u0301 is 12", {"qwen": qwen, "other": make_tokenizer(tmp_path / "other")}
    for name, family in (("qwen", "qwen2"), ("other", "llama")):
        save_run(tmp_path / f"{name}-run", MODELS["qwen2"], {"tokenizer": str(tmp_path / name)})
        export(tmp_path / f"{name}-run", out := tmp_path / f"{name}-hf", "hf", None)
        assert transformers.AutoConfig.from_pretrained(out).model_type == family
        assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == tokenizers[name](text).input_ids
    save_run(tmp_path / "window", MODELS["qwen2"] | {"sliding_window": 4}, {"tokenizer": "bytes"})
    with pytest.raises(Refusal, match="--tokenizer none"):
        export(tmp_path / "window", tmp_path / "out", "hf", None)
    export(tmp_path / "window", tmp_path / "out", "hf", None, "none")


@pytest.mark.parametrize("format", ["hf", "megatron"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, format):
    weights = {f"weights/{name}": weight for name, weight in random_weights(LLAMA).items()}
    weights["weights/model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan if format == "hf" else -torch.inf
    with store_for(tmp_path / "run", model=LLAMA) as store:
        store.save(1, cut(weights), {"dtype": "fp32"})
    with pytest.raises(Refusal, match=r"layers\.1\.mlp\.up_proj\.weight in .* holds (nan|inf)"):
        export(tmp_path / "run", tmp_path / "out", format, None)
    assert not (tmp_path / "out").exists()


def test_a_diverged_checkpoint_must_be_named_outright(tmp_path, capsys):
    monitor = LossMonitor(sound_step=0, uniform_loss=5, hopeless_steps=3).model_dump()
    with store_for(tmp_path / "run", model=LLAMA) as store:
        weights = {f"weights/{name}": weight for name, weight in random_weights(LLAMA).items()}
        store.save(1, cut(weights), {"dtype": "fp32", "monitor": monitor})
    with pytest.raises(Refusal, match="saved while its run diverged"):
        export(tmp_path / "run", tmp_path / "out", "hf", None)
    export(tmp_path / "run/checkpoints/step-000001", tmp_path / "out", "hf", None)
    assert "saved while its run diverged" in capsys.readouterr().err


def save_adapters(run, model, dtype="fp32", size=0.1, seq_len=SEQ_LEN):
    """Returns each update, by the name of its weight."""
    sections = {"model": model, "lora": {"rank": 2, "alpha": 2, "targets": ["up_proj"]}, "data": {"seq_len": seq_len}}
    config = config_from_dict(sections | {"run": {"dir": str(run)}})
    weights = {name: size * torch.randn(shape) for name, shape in config.trained_shapes().items()}
    state = {"dtype": dtype} | identify_base(Base.of(config, open_checkpoint), None, Team())
    with Store(config, print) as store:
        store.save(1, cut({f"weights/{name}": weight for name, weight in weights.items()}), state)
    return {
        name.replace("lora_B.", ""): b @ weights[name.replace("lora_B", "lora_A")]
        for name, b in weights.items()
        if "lora_B" in name
    }


def test_the_default_merge_keeps_an_update_that_bf16_would_lose(tmp_path):
    base = make_model(tmp_path / "base").bfloat16()
    base.save_pretrained(tmp_path / "base")
    updates = save_adapters(tmp_path / "run", {"hf": str(tmp_path / "base"), "init": "pretrained"}, "bf16", 0.01)
    export(tmp_path / "run", tmp_path / "hf", "hf", None)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    for name, update in updates.items():
        kept = merged.get_parameter(name).float() - base.get_parameter(name).float()
        torch.testing.assert_close(kept, update, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("changes", "seq_len", "has_base"),
    [({}, 64, False), ({"max_position_embeddings": 32}, 32, False), ({"rope_theta": 77}, 64, True), ({}, 128, True)],
)
def test_an_adapter_has_its_base_beside_it_only_if_the_run_changed_it(tmp_path, changes, seq_len, has_base):
    import peft

    make_model(base := tmp_path / "base", "qwen2", max_position_embeddings=64)
    tokenizer = make_tokenizer(base)
    save_adapters(tmp_path / "run", {"hf": str(base), "init": "pretrained"} | changes, seq_len=seq_len)
    for format in ("hf", "peft"):
        export(tmp_path / "run", tmp_path / format, format, None)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")
    assert model.config.name_or_path == str(tmp_path / "peft/base" if has_base else base)
    assert model.config.max_position_embeddings >= seq_len
    assert model.config.rope_parameters["rope_theta"] == changes.get("rope_theta", 10000)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_same_logits(model(TOKENS).logits, merged(TOKENS).logits)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "peft")("e\u0301").input_ids
    assert ids == tokenizer("e\u0301").input_ids


def test_an_adapter_names_the_commit_of_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    make_model(snapshot := tmp_path / "cache/models--org--model/snapshots" / (commit := "a" * 40))
    make_tokenizer(snapshot)
    save_adapters(tmp_path / "run", {"hf": f"org/model@{commit}", "init": "pretrained"})
    (snapshot / "model.safetensors").unlink()
    export(tmp_path / "run", tmp_path / "peft", "peft", None)
    settings = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("org/model", commit)


def test_a_running_export_pins_the_checkpoint_and_its_base(tmp_path, monkeypatch):
    save_run(tmp_path / "base", LLAMA)
    save_adapters(tmp_path / "run", LLAMA | {"init": str(tmp_path / "base")})
    checkpoints, pinned, read = list(tmp_path.glob("*/checkpoints/step-000001")), [], ExportedWeights.read

    def watched(*arguments):
        pinned.append(all(map(pins_of, checkpoints)))
        return read(*arguments)

    monkeypatch.setattr(ExportedWeights, "read", watched)
    export(tmp_path / "run", tmp_path / "hf", "hf", None)
    assert len(checkpoints) == 2 and set(pinned) == {True} and not any(map(pins_of, checkpoints))


def test_a_disk_that_cannot_rename_a_folder_gets_the_same_export(tmp_path, monkeypatch):
    def like_a_bucket(path, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    save_run(tmp_path / "run", LLAMA)
    export(tmp_path / "run", tmp_path / "plain", "hf", None)
    monkeypatch.setattr(Path, "rename", like_a_bucket)
    export(tmp_path / "run", tmp_path / "bucket/out", "hf", None)
    expected, found = (files_under(tmp_path / name) for name in ("plain", "bucket"))
    assert {tmp_path / "bucket/out" / path.name: content for path, content in expected.items()} == found
