"""The hybrids, DeepSeek-V3 and gpt-oss come from Transformers' files and go back to them, and to PEFT's."""

import json
import shutil

import pytest
import torch
import transformers

from ithaca.engine.checkpoint import boxes
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.export.export import export
from ithaca.engine.export.weights import ExportedWeights
from ithaca.engine.weights.inheritance import inherit
from ithaca.models import hf_weights
from ithaca.models.architecture import Architecture
from ithaca.models.hf_config import read_hf_config, to_hf_config
from ithaca.models.ops.rotary import Rotary
from ithaca.parallel_state.errors import Refusal
from tests.engine.runs import column, stored
from tests.experts.test_formats import (
    IDS,
    TEXT,
    assert_has_the_loss,
    base_of,
    exported,
    read_in_shards,
    tensors_in,
    train_all,
    tuning,
)
from tests.oracle import MODEL
from tests.ranks import run_ranks

from .published import publish, publish_multimodal, quantise_to_fp8, quantise_to_mxfp4, random_model, rewrite
from .reference import DEEPSEEK, GPT_OSS, MODELS, NEXT, QWEN, QWEN_MOE, as_transformers_holds

DEEPSEEK_MTP = [f"model.layers.2.{name}.weight" for name in ("eh_proj", "enorm", "embed_tokens", "shared_head.head")]
WIDE_OSS = GPT_OSS | {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}  # NF4's blocks are of 64.
RUNS = {name: (name, {}) for name in MODELS} | {
    "hybrid adapters": ("qwen3_5_text", {"rank": 3, "alpha": 5}),
    "multimodal adapters": ("qwen3_5_moe_text", {"rank": 2, "targets": ["in_proj_qkv", "experts.down_proj"]}),
    "fused adapters": ("qwen3_next", {"rank": 2}),
    "latent adapters": ("deepseek_v3", {"rank": 3}),
    "transposed adapters": ("gpt_oss", {"rank": 3}),
    "fp8 adapters": ("fp8", {"rank": 2, "targets": ["kv_a_proj_with_mqa", "kv_b_proj"]}),
    "mxfp4 adapters": ("mxfp4", {"rank": 2, "quantize": "nf4"}),
}
ADAPTERS = [name for name in RUNS if name not in MODELS]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "published"
    publish(folder / "qwen3_5_text", QWEN)
    publish_multimodal(folder / "qwen3_5_moe_text", QWEN_MOE)
    publish(folder / "qwen3_next", NEXT, extra=["mtp.fc.weight"])
    publish(folder / "deepseek_v3", DEEPSEEK, extra=DEEPSEEK_MTP)
    publish(folder / "gpt_oss", GPT_OSS)
    publish(folder / "fp8", DEEPSEEK, extra=DEEPSEEK_MTP)
    publish(folder / "mxfp4", WIDE_OSS)
    for name, quantise in ("fp8", quantise_to_fp8), ("mxfp4", quantise_to_mxfp4):
        rewrite(shutil.copytree(folder / name, folder / f"{name} unpacked"), quantise(folder / name))
    return folder


@pytest.fixture(scope="module")
def runs(published):
    """Each family is tuned whole, and with adapters, at tp2."""
    folder = published.parent
    (folder / "text.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
    sections = {"parallel": {"tp": 2, "ep": 1}, "train": {"global_batch": 1}}
    configs = [tuning(folder, name, family, lora=lora, **sections) for name, (family, lora) in RUNS.items()]
    return folder, dict(zip(RUNS, run_ranks(2, train_all, configs)[0], strict=True))


@pytest.fixture
def small_blocks(monkeypatch):
    """An expert takes several blocks, which cut NF4's, and no read is larger than one."""
    read = ExportedWeights.read

    def bounded(weights, name, box):
        values = read(weights, name, box)
        assert values.numel() <= 1500
        return values

    monkeypatch.setattr(boxes, "CHUNK_BYTES", 4 * 1500)
    monkeypatch.setattr(ExportedWeights, "read", bounded)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def assert_reads(folder, expected):
    base = base_of(folder)
    found = as_transformers_holds(base.model, read_in_shards(base))
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*MODELS, "fp8 adapters"])
def test_the_first_loss_is_the_pretrained_models(runs, published, name):
    assert_has_the_loss(load(published / (name if name in MODELS else "fp8 unpacked")), runs[0] / name, 0)


@pytest.mark.parametrize(
    ("name", "format"), [*((name, "hf") for name in RUNS), ("qwen3_5_moe_text", "hf-fused"), ("gpt_oss", "hf-fused")]
)
def test_an_export_has_the_loss_that_the_run_had_next(runs, name, format, tmp_path, small_blocks):
    exported(runs, name, tmp_path, format)
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values()) and column(runs[0] / name, "loss")[2] < column(runs[0] / name, "loss")[0] - 0.01
    assert_has_the_loss(model, runs[0] / name, 2)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert [*transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT), 256] == IDS[0].tolist()
    if format == "hf-fused":
        assert tensors_in(tmp_path).keys() == model.state_dict().keys()


@pytest.mark.parametrize("family", MODELS)
def test_an_export_has_the_trained_weights_under_the_published_names(runs, family, tmp_path):
    exported(runs, family, tmp_path / "ours", "hf")
    trained = stored(runs[0] / family / "checkpoints/step-000002")[0]
    weights = {key.removeprefix("weights/"): x for key, x in trained.items() if key.startswith("weights/")}
    expected = random_model(MODELS[family])
    expected.load_state_dict(as_transformers_holds(base_of(tmp_path / "ours").model, weights))
    expected.save_pretrained(tmp_path / "theirs")
    theirs = {name.replace("language_model.", ""): x for name, x in tensors_in(tmp_path / "theirs").items()}
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), theirs, rtol=0, atol=0)
    torch.testing.assert_close(load(tmp_path / "ours")(IDS).logits, expected(IDS).logits, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error:.*(missing adapter keys|no parameter was matched|no module was matched)")
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_loads_the_trained_adapters_and_adds_none(runs, name, tmp_path, small_blocks):
    import peft

    notes = exported(runs, name, tmp_path, "peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_has_the_loss(model, runs[0] / name, 2)
    assert tensors_in(tmp_path).keys() == peft.get_peft_model_state_dict(model).keys()
    assert (tmp_path / "base").exists() == name.startswith(("multimodal", "fp8", "mxfp4"))
    assert ("dequantised" in notes) == name.startswith("fp8")


@pytest.mark.parametrize(
    ("name", "at_the_start", "in_the_export"),
    [
        ("qwen3_5_moe_text", "its visual are left out", "visual.* (for images), mtp.* (multi-token prediction)"),
        ("qwen3_next", "leaves out: mtp.* (multi-token", "mtp.*"),
        ("deepseek_v3", "leaves out: model.layers.2.* (multi-token", "model.layers.2.*"),
        ("fp8 adapters", "is in block FP8, which is dequantised", "model.layers.2.*"),
    ],
)
def test_what_is_left_out_is_named(runs, tmp_path, name, at_the_start, in_the_export):
    assert at_the_start in runs[1][name]
    assert f"lacks the pretrained model's {in_the_export}" in exported(runs, name, tmp_path, "hf")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_each_rank_reads_its_boxes(tmp_path, family, fused):
    publish(tmp_path, MODELS[family], fused)
    assert_reads(tmp_path, random_model(MODELS[family]))


@pytest.mark.parametrize(("model", "fused"), [(QWEN, False), (QWEN_MOE, False), (QWEN_MOE, True)])
def test_qwen_is_read_from_a_multimodal_model_and_from_its_text_saved_again(tmp_path, model, fused):
    publish_multimodal(tmp_path / "whole", model, fused)
    assert {name.split(".")[1] for name in tensors_in(tmp_path / "whole")} >= {"language_model", "visual", "fc"}
    load(tmp_path / "whole").save_pretrained(tmp_path / "text")
    assert "model.language_model.norm.weight" in tensors_in(tmp_path / "text")
    for folder in "whole", "text":
        assert_reads(tmp_path / folder, random_model(model))


@pytest.mark.parametrize(
    ("model", "fused", "scales"),
    [
        (DEEPSEEK, False, torch.float32),
        (DEEPSEEK, True, torch.float8_e8m0fnu),
        (QWEN_MOE, False, torch.bfloat16),
        (MODEL, False, torch.float32),
        (WIDE_OSS, False, None),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else str(value),
)
def test_each_rank_dequantises_its_boxes_as_transformers_does(tmp_path, model, fused, scales, monkeypatch):
    sizes, read = [], hf_weights._Quantised.read
    monkeypatch.setattr(hf_weights, "_UNPACKED_VALUES", 1000)
    monkeypatch.setattr(hf_weights._Quantised, "read", lambda *call: sizes.append((x := read(*call)).numel()) or x)
    (publish_multimodal if model is QWEN_MOE else publish)(folder := tmp_path / "packed", model, fused)
    unpacked = shutil.copytree(folder, tmp_path / "unpacked")
    rewrite(unpacked, quantise_to_fp8(folder, scales) if scales else quantise_to_mxfp4(folder))
    assert_reads(folder, load(unpacked))
    assert 0 < max(sizes) <= 1000


SCALES, BLOCKS = "model.layers.0.self_attn.o_proj.weight_scale_inv", "model.layers.0.mlp.experts.down_proj_blocks"


@pytest.mark.parametrize(
    ("name", "tensors", "stated", "words"),
    [
        ("fp8", {SCALES: None}, {}, "o_proj.weight is F8_E4M3, so the model is quantised. .* with its scales"),
        ("fp8", {SCALES: torch.ones(())}, {}, r"its scales are F32 \[\], which is not the block FP8"),
        ("fp8", {SCALES.removesuffix("_scale_inv"): torch.ones(32, 64)}, {}, r"is F32 \[32, 64\] and its scales"),
        ("fp8", {}, {"weight_block_size": [128, 128]}, r"not the block FP8 with weight_block_size=\[128, 128\]"),
        ("fp8", {}, {"weight_block_size": None}, "weight_block_size=null, and .* only block FP8 and MXFP4"),
        ("fp8", {}, {"weight_block_size": [0, 128]}, r"weight_block_size=\[0, 128\]"),
        ("fp8", {}, {"quant_method": "awq"}, "quant_method='awq', and .* use a bf16 release"),
        ("fp8", {}, {"quant_method": "mxfp4"}, "is F8_E4M3, so the model is quantised"),
        ("mxfp4", {BLOCKS: None}, {}, "down_proj_scales has no quantised tensor of its own"),
        ("mxfp4", {BLOCKS: torch.ones(4, 128, 2, 32, dtype=torch.uint8)}, {}, "which is not the MXFP4"),
    ],
)
def test_other_quantised_files_are_refused(published, tmp_path, name, tensors, stated, words):
    folder = shutil.copytree(published / name, tmp_path / "model")
    stated = json.loads((folder / "config.json").read_text())["quantization_config"] | stated
    kept = {name: x for name, x in (tensors_in(folder) | tensors).items() if x is not None}
    rewrite(folder, kept, quantization_config=stated)
    with pytest.raises(Refusal, match=words):
        base_of(folder).fill({})


@pytest.mark.parametrize("family", MODELS)
def test_megatrons_format_is_refused_before_any_work(runs, family, tmp_path, monkeypatch):
    monkeypatch.setattr("ithaca.engine.export.export.open_checkpoint", None)
    with pytest.raises(Refusal, match=f"this {family} computes something else. Use --format hf"):
        export(runs[0] / family, tmp_path / "out", "megatron", None, print)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    with pytest.raises(Refusal, match=f"this {family} computes something else. Give model.init"):
        inherit(config_from_dict({"model": MODEL | MODELS[family] | {"init": str(tmp_path)}}))


FULL, LINEAR = "full_attention", "linear_attention"
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 1e7, "partial_rotary_factor": 0.25}
LONGER = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
# Each has the keys of the published file that Transformers' own saving does not write, or writes otherwise.
QWEN_KEYS = {"attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
QWEN_KEYS |= {"layer_types": [LINEAR] * 3 + [FULL], "rope_parameters": MROPE | {"rope_type": "default"}}
DEEPSEEK_KEYS = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
DEEPSEEK_KEYS |= {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}, "num_nextn_predict_layers": 1}
DEEPSEEK_KEYS |= {"max_position_embeddings": 163840, "rope_theta": 10000}
DEEPSEEK_KEYS["rope_scaling"] = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32}
DEEPSEEK_KEYS["rope_scaling"]["original_max_position_embeddings"] = 4096
GPT_OSS_KEYS = {"experts_per_token": 4, "initial_context_length": 4096, "router_aux_loss_coef": 0.9}
GPT_OSS_KEYS |= {"rope_scaling": LONGER | {"truncate": False}, "layer_types": ["sliding_attention", FULL] * 2}


@pytest.mark.parametrize(
    ("family", "given"),
    [
        *((family, {}) for family in MODELS),
        ("qwen3_5_text", QWEN_KEYS | {"tie_word_embeddings": True}),
        ("qwen3_5_text", {"layer_types": [FULL, LINEAR, LINEAR, FULL], "full_attention_interval": 2}),
        ("qwen3_5_text", {"layer_types": [LINEAR] * 4}),
        ("qwen3_5_moe_text", QWEN_KEYS | {"rope_parameters": MROPE | LONGER}),
        ("qwen3_next", {"full_attention_interval": 2, "use_sliding_window": False, "rope_scaling": None}),
        ("qwen3_next", {"partial_rotary_factor": 0.5, "rope_scaling": LONGER, "decoder_sparse_step": 2}),
        ("deepseek_v3", DEEPSEEK_KEYS),
        ("deepseek_v3", {"q_lora_rank": None, "qk_rope_head_dim": 32, "rope_interleave": False}),
        ("gpt_oss", GPT_OSS_KEYS),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}, "layer_types": [FULL] * 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value)[:40],
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, given):
    given = {"model_type": family, "num_hidden_layers": 4} | given
    (tmp_path / "config.json").write_text(json.dumps(given))
    ours = Architecture(**read_hf_config(tmp_path))
    empty = {name: torch.empty(shape, device="meta") for name, shape in ours.parameter_shapes().items()}
    shapes = {name: x.shape for name, x in as_transformers_holds(ours, empty).items()}
    for config in given, to_hf_config(ours, "bf16"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        theirs = transformers.AutoConfig.from_pretrained(tmp_path)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(theirs)
        tied = ["lm_head.weight"] * theirs.tie_word_embeddings
        assert {name: x.shape for name, x in model.state_dict().items() if name not in tied} == shapes
        own_keys = set(ours.family_keys) - set(Architecture.model_fields) | {"rms_norm_eps", "eos_token_id"}
        for key in own_keys - {"partial_rotary_factor", "full_attention_interval", "full_attention_layers"}:
            assert getattr(ours, key) == getattr(theirs, key), key
        for layer, own in zip(model.model.layers, ours.spec.layers, strict=True):
            if attention := getattr(layer, "self_attn", None):
                assert getattr(attention, "sliding_window", None) == own.mixer.window
                assert attention.scaling == pytest.approx(own.mixer.scale or ours.head_size**-0.5)
        rotary, cos = (
            type(model.model.rotary_emb)(theirs),
            Rotary(ours.rope, 50, IDS.device).tables(torch.arange(50))[0],
        )
        expected = (torch.arange(50)[:, None] * rotary.inv_freq).cos() * rotary.attention_scaling
        torch.testing.assert_close(cos[:, 0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "given", "words"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_next", {"layer_types": [LINEAR]}, "layer_types=.* for each of 48 layers"),
        ("qwen3_next", {"linear_num_value_heads": 24}, "must be a multiple of linear_num_key_heads=16"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
    ],
)
def test_what_ithaca_cannot_compute_is_refused_by_name(tmp_path, family, given, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | given))
    with pytest.raises(Refusal, match=words):
        read_hf_config(tmp_path)
