import itertools
import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ithaca.engine.config.load import load_config
from ithaca.models import hf_config
from ithaca.models.architecture import Architecture
from ithaca.models.hf_config import read_hf_config, to_hf_config
from ithaca.models.ops.rotary import Rotary
from ithaca.parallel_state.errors import Refusal

FAMILIES = ["llama", "qwen2", "qwen3", "mistral"]
FULL, SLIDING = "full_attention", "sliding_attention"
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALARS = ["max_position_embeddings", "rms_norm_eps", "initializer_range", "pad_token_id", "bos_token_id"]
SCALARS += ["eos_token_id", "tie_word_embeddings", "num_attention_heads"]


@pytest.fixture
def saved(tmp_path):
    def saved(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return saved


def assert_transformers_builds(architecture, folder):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert {name: tuple(each.shape) for name, each in model.named_parameters()} == architecture.parameter_shapes()
    assert [getattr(config, name) for name in SCALARS] == [getattr(architecture, name) for name in SCALARS]
    shared = config.sliding_window if config.model_type == "mistral" else None
    windows = [getattr(layer.self_attn, "sliding_window", shared) for layer in model.model.layers]
    assert windows == [architecture.window(layer) for layer in range(architecture.num_hidden_layers)]
    rope = architecture.rope_scaling.model_dump(exclude_none=True) if architecture.rope_scaling else {}
    theirs = {key: value for key, value in config.rope_parameters.items() if key != "type"}
    assert theirs == {"rope_type": "default", "rope_theta": architecture.rope_theta} | rope
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"use_sliding_window": True},
        SMALL | {"num_key_value_heads": 4, "head_dim": 16, "tie_word_embeddings": True, "eos_token_id": [1, 2]},
        SMALL | {"attention_bias": True, "mlp_bias": True, "sliding_window": 6, "pretraining_tp": 2},
        SMALL | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
        SMALL | {"use_sliding_window": True, "head_dim": 8, "layer_types": [SLIDING, FULL, SLIDING]},
        SMALL | {"sliding_window": None, "rope_theta": 5e5, "rope_scaling": LLAMA3},
        SMALL | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 16.0}},
        SMALL | {"rope_theta": 7.0, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}},
        SMALL | {"original_max_position_embeddings": 64, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    ],
)
def test_a_sparse_config_reads_and_exports_as_transformers_reads_it(saved, family, fields):
    folder = saved({"model_type": family} | fields)
    architecture = Architecture(**read_hf_config(folder))
    assert_transformers_builds(architecture, folder)
    exported = to_hf_config(architecture, "bf16")
    explicit = {"head_dim": architecture.head_size, "num_key_value_heads": architecture.kv_heads}
    if (scaling := architecture.rope_scaling) and scaling.rope_type == "yarn":
        explicit["max_position_embeddings"] = scaling.factor * scaling.original_max_position_embeddings
    assert read_hf_config(saved(exported)) == architecture.model_dump() | explicit


def test_both_spellings_of_rope_import_alike_and_are_exported(saved):
    old = {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}
    new = {"rope_parameters": old["rope_scaling"] | {"rope_theta": 5e5}}
    fields = read_hf_config(saved({"model_type": "llama"} | old))
    assert fields == read_hf_config(saved({"model_type": "llama"} | new))
    exported = to_hf_config(Architecture(**fields), "bf16")
    assert exported == exported | old | new | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_is_exact_or_refused(saved, family):
    windows = [{}, {"sliding_window": 5}, {"sliding_window": 5, "layer_types": [SLIDING, FULL, SLIDING]}]
    widths = [{}, {"hidden_size": 30, "head_dim": 8}]
    for attention_bias, mlp_bias, window, width in itertools.product([False, True], [False, True], windows, widths):
        fields = SMALL | window | width | {"attention_bias": attention_bias, "mlp_bias": mlp_bias}
        architecture = Architecture(model_type=family, **fields)
        if family == "qwen3":
            expressible = not mlp_bias
        else:
            as_llama = not (window or width) and (attention_bias or family != "qwen2")
            expressible = as_llama or not (attention_bias or mlp_bias)
        if expressible:
            exported = to_hf_config(architecture, "fp32")
            model = assert_transformers_builds(architecture, saved(exported))
            assert exported["architectures"] == [type(model).__name__]
        else:
            with pytest.raises(Refusal, match=r"model\.(attention|mlp)_bias=true"):
                to_hf_config(architecture, "fp32")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_parameters": {FULL: {"rope_theta": 5.0}}}, FULL),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4}}, "hides"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"layer_types": [SLIDING] * 3}, "sliding_window"),
        ({"num_hidden_layers": 10**12, "use_sliding_window": True}, "num_hidden_layers"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
    ],
)
def test_other_mathematics_is_refused_by_name(saved, fields, words):
    folder = saved({"model_type": "qwen2"} | SMALL | fields)
    with pytest.raises(Refusal, match=words) as caught:
        read_hf_config(folder)
    assert str(folder / "config.json") in str(caught.value)


def test_the_file_as_it_is_saved(tmp_path):
    with pytest.raises(Refusal, match=r"has no config\.json"):
        read_hf_config(tmp_path)
    path = tmp_path / "mine.JSON"
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(json.dumps({"model_type": "llama"} | SMALL, indent=1), encoding, newline="\r\n")
        assert read_hf_config(path)["hidden_size"] == 32
    for text in "", "{,}", "[]", "[" * 100_000, "9" * 5000:
        path.write_text(text)
        with pytest.raises(Refusal, match=r"mine\.JSON"):
            read_hf_config(path)


@pytest.mark.parametrize("name", ["smollm2-135m", "smollm3-3b"])
def test_a_preset_is_its_published_config(name):
    from huggingface_hub import hf_hub_download

    preset = load_config(name).model
    try:
        path = hf_hub_download(preset.hf, "config.json")
    except OSError as error:
        pytest.skip(f"{preset.hf} cannot be downloaded: {error}")
    assert read_hf_config(path) == preset.model_dump(include=set(preset.family_keys))


def test_a_released_attn_factor_is_ignored_as_transformers_ignores_it(saved):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "attn_factor": 0.8782488}
    folder = saved({"model_type": "qwen3", "rope_scaling": yarn} | SMALL)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).model.rotary_emb
    positions = torch.arange(8)
    cos, _ = Rotary(Architecture(**read_hf_config(folder)).rope, 8, positions.device).tables(positions)
    torch.testing.assert_close(cos[:, 0], theirs(cos, positions[None])[0][0, :, : cos.shape[-1]])


def test_a_refusal_says_where_to_edit(saved, monkeypatch):
    folder = saved({"model_type": "llama", "attention_dropout": 0.1} | SMALL)
    with pytest.raises(Refusal, match=re.escape(f"model.hf={folder / 'edited.json'}")):
        read_hf_config(folder)
    (folder / "edited.json").write_text(json.dumps({"model_type": "llama"} | SMALL))
    assert read_hf_config(folder / "edited.json")["hidden_size"] == 32
    monkeypatch.setattr(hf_config, "locate", lambda *_: folder)
    with pytest.raises(Refusal, match="hf download org/model --revision v2 --local-dir FOLDER"):
        read_hf_config("org/model@v2")
