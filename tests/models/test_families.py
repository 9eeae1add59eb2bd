"""Gemma 3, OLMo 2, OLMo 3, SmolLM3 and EXAONE 4 against Transformers: on every axis, and their files both ways."""

import json

import peft
import pytest
import torch
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.export.export import export
from ithaca.engine.plan.warnings import setting_warnings
from ithaca.models import Architecture
from ithaca.models.hf_config import read_hf_config, to_hf_config
from ithaca.models.memory import MemoryOptions
from ithaca.parallel_state import Layout, Refusal
from tests import tiny_hf
from tests.engine.runs import rank_train, stored
from tests.engine.test_parity import assert_layout_matches
from tests.models.families import EXAONE, FULL, GEMMA, MODELS, OLMO2, OLMO3, SHARED_KV, SLIDING, SMOLLM3, YARN
from tests.oracle import make_config, reference_model
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("model", "layout", "sections"),
    [
        (GEMMA, "tp2 sp2", {"memory": {"mode": "smallest", "tile_tokens": 12, "loss_tile_tokens": 12}}),
        (GEMMA, "ring2 pp2", {"train": {"z_loss": 0.05}}),
        (GEMMA, "dp2", {"memory": {"mode": "lean"}, "lora": {"rank": 4}}),
        (OLMO2, "tp2 dp2", {}),
        (OLMO2 | SHARED_KV, "tp2 sp2", {"memory": {"mode": "smallest", "tile_tokens": 12}}),
        (OLMO2 | SHARED_KV, "tp2 sp2", {"parallel": {"sp_overlap": 2}}),
        (OLMO2 | {"num_key_value_heads": 1}, "tp3", {"memory": {"mode": "lean"}}),
        (OLMO3, "sp2 ring2", {"parallel": {"ring_mode": "all_gather"}, "memory": {"mode": "lean", "head_groups": 2}}),
        (OLMO3, "pp2 replicas2", {"parallel": {"pp_interleave": 2}}),
        (OLMO3, "tp2", {"memory": {"mode": "smallest"}, "lora": {"rank": 4}}),
        (SMOLLM3, "tp2 ring2", {"memory": {"mode": "smallest"}}),
        (SMOLLM3 | {"no_rope_layers": [0, 1, 1, 0]}, "sp2", {"memory": {"recompute_layers": 1}}),
        (EXAONE, "tp2 sp2", {"memory": {"mode": "lean"}}),
    ],
    ids=lambda value: value.get("model_type", " ".join(value)) if isinstance(value, dict) else value,
)
def test_training_matches_transformers(model, layout, sections):
    assert_layout_matches(layout, model=model, **sections)


@pytest.mark.slow
@pytest.mark.parametrize("model", [GEMMA, OLMO2 | SHARED_KV], ids=lambda model: model["model_type"])
def test_compiled(model):
    assert_layout_matches("tp2", model=model, train={"compile": True}, memory={"recompute_layers": 1, "head_groups": 2})


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 43)[None], use_cache=False).logits


def saved_by_transformers(folder, family):
    config = make_config(model=MODELS[family] | {"vocab_size": 272, "initializer_range": 0.2})
    torch.manual_seed(0)
    weights = {name: 0.3 * torch.randn(shape) for name, shape in config.model.parameter_shapes().items()}
    reference_model(config, weights)[0].save_pretrained(folder)
    tiny_hf.make_tokenizer(folder)
    return config


@pytest.mark.parametrize("family", MODELS)
def test_a_pretrained_model_trains_and_its_export_gives_transformers_logits(tmp_path, family):
    meant = saved_by_transformers(tmp_path / "hf", family)
    (tmp_path / "text.txt").write_text(text := "The quick brown fox jumps over the lazy dog. " * 2)
    keys = f"model.hf={tmp_path}/hf model.init=pretrained data.train={tmp_path}/text.txt run.dir={tmp_path}/run "
    keys += "data.tokenizer=null data.shuffle=false data.seq_len=40 train.steps=1 train.global_batch=1 parallel.tp=2 "
    config = load_config("tiny", (keys + "train.dtype=fp32 train.device=cpu optimizer.warmup_steps=1").split())
    assert config.model.spec == meant.model.spec
    run_ranks(2, rank_train, config)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(text).input_ids[:41]
    first_loss = json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"]
    assert first_loss == pytest.approx(tiny_hf.loss_of(tiny_hf.load_model(tmp_path / "hf"), ids), abs=5e-6)

    export(tmp_path / "run", tmp_path / "out", "hf", "fp32", print)
    trained = {name: stored(tmp_path / "run")[0][f"weights/{name}"] for name in config.trained_shapes()}
    exported = tiny_hf.load_model(tmp_path / "out")
    assert exported.config.model_type == family
    torch.testing.assert_close(logits(exported), logits(reference_model(meant, trained)[0]), atol=1e-5, rtol=0)
    assert not torch.allclose(logits(exported), logits(tiny_hf.load_model(tmp_path / "hf")), atol=1e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids[:41] == ids
    with pytest.raises(Refusal, match=f"this {family} computes something else. Use --format hf"):
        export(tmp_path / "run", tmp_path / "megatron", "megatron", "fp32", print)


@pytest.mark.parametrize("original_names", [True, False])
def test_a_multimodal_gemma_gives_its_language_model(tmp_path, original_names):
    text = tiny_hf.SIZES | {"num_hidden_layers": 6, "sliding_window": 5}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    whole.save_pretrained(tmp_path / "hf", save_original_format=original_names)
    keys = f"model.hf={tmp_path}/hf model.init=pretrained run.dir={tmp_path}/run lora.rank=2 optimizer.lr=0 "
    config = load_config("tiny", (keys + "data.seq_len=16 train.steps=1 train.dtype=fp32 train.device=cpu").split())
    assert "vision_tower and multi_modal_projector are left out" in run_ranks(1, rank_train, config)[0]
    export(tmp_path / "run", tmp_path / "out", "peft", None, print)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(exported), logits(whole.eval()), atol=1e-5, rtol=0)


def assert_transformers_builds(model, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert {name: tuple(each.shape) for name, each in theirs.named_parameters()} == model.parameter_shapes()
    for key in "rms_norm_eps", "pad_token_id", "bos_token_id", "eos_token_id", "initializer_range":
        assert getattr(config, key) == getattr(model, key)
    for index, (layer, other) in enumerate(zip(model.spec.layers, theirs.model.layers, strict=True)):
        attention, rope = other.self_attn, config.rope_parameters
        rope = rope[config.layer_types[index]] if FULL in rope else rope
        slides = getattr(attention, "is_sliding", True)
        assert layer.mixer.window == (getattr(attention, "sliding_window", None) if slides else None)
        assert (layer.mixer.scale or model.head_size**-0.5) == attention.scaling
        if config.model_type == "exaone4":
            attention.use_rope = attention.sliding_window is None or attention.is_sliding
        assert bool(layer.mixer.rope) == bool(getattr(attention, "use_rope", True))
        if ours := layer.mixer.rope:
            assert (ours.theta, ours.scaling and ours.scaling.factor) == (rope["rope_theta"], rope.get("factor"))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_hidden_layers": 2},
        {"num_hidden_layers": 7, "sliding_window": 9, "use_sliding_window": True, "sliding_window_pattern": 3},
        {"num_hidden_layers": 6, "rope_theta": 7e4, "rope_local_base_freq": 50.0, "rope_scaling": YARN},
        {"num_hidden_layers": 2, "sliding_window": 5, "use_sliding_window": True, "layer_types": [FULL, SLIDING]},
        {"num_hidden_layers": 2, "sliding_window": 5, "use_sliding_window": True, "layer_types": [SLIDING] * 2},
        {"num_hidden_layers": 3, "layer_types": [FULL] * 3, "attention_bias": True, "mlp_bias": True},
    ],
    ids=str,
)
def test_a_sparse_config_reads_and_exports_as_transformers_reads_it(tmp_path, family, fields):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | fields))
    model = Architecture(**read_hf_config(tmp_path))
    assert_transformers_builds(model, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(exported := to_hf_config(model, "bf16")))
    assert exported["model_type"] == family
    assert_transformers_builds(model, tmp_path)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "hidden_activation": "relu"}, "relu"),
        ({"model_type": "gemma3_text", "rope_parameters": {SLIDING: YARN}}, "scales the layers of sliding_attention"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_theta": 5.0}}, "one object for full_attention"),
        ({"model_type": "olmo3", "rope_scaling": {"type": "yarn", "factor": 2}}, "call it rope_type"),
        ({"model_type": "gemma3_text", "sliding_window": None}, "sliding_window is null"),
        ({"model_type": "olmo2", "clip_qkv": 8}, "clip_qkv"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers has 2 entries"),
    ],
)
def test_other_mathematics_is_refused_by_name(tmp_path, fields, words):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(Refusal, match=words):
        read_hf_config(tmp_path)


def test_a_familys_keys_go_with_it():
    with pytest.raises(Refusal, match="query_pre_attn_scalar has no effect with model_type=llama"):
        load_config("tiny", ["model.query_pre_attn_scalar=3"])
    assert "query_pre_attn_scalar" not in load_config("gemma3-1b", ["model.model_type=qwen3"]).model.model_dump()
    assert load_config("llama3.2-1b", ["model.model_type=gemma3_text"]).model.hidden_act == "gelu_pytorch_tanh"
    idle = load_config("tiny", ["model.model_type=olmo3", "model.sliding_window_pattern=2"])
    assert "warning: model.sliding_window_pattern changes nothing in this model" in setting_warnings(
        idle, Layout(), MemoryOptions()
    )
    cut = load_config("gemma3-1b", ["model.num_hidden_layers=7"]).model
    assert [cut.window(index) for index in range(7)] == [*[512] * 5, None, 512]


def test_a_stage_takes_its_familys_keys_from_the_weights(tmp_path):
    keys = [
        "model.hidden_size=32",
        "model.intermediate_size=32",
        "data.seq_len=16",
        "train.steps=1",
        "train.device=cpu",
    ]
    own = ["model.model_type=smollm3", "model.no_rope_layer_interval=2"]
    run_ranks(1, rank_train, load_config("tiny", [*keys, *own, f"run.dir={tmp_path}/first"]))
    run_ranks(1, rank_train, load_config("tiny", [*keys, f"model.init={tmp_path}/first", f"run.dir={tmp_path}/next"]))
    model = load_config(tmp_path / "next/config.yaml").model
    assert (model.model_type, model.no_rope_layer_interval) == ("smollm3", 2)
    with pytest.raises(Refusal, match=r"model\.model_type is olmo2, but .* was trained with smollm3"):
        run_ranks(1, rank_train, load_config("tiny", [*keys, "model.model_type=olmo2", f"run.dir={tmp_path}/first"]))
