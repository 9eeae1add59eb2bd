"""What a change of `model_type` on a small preset gives."""

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.plan.memory import memory_options
from ithaca.engine.plan.warnings import setting_warnings
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.layout import Layout


def warnings_of(keys):
    config = load_config("tiny", keys.split())
    return " ".join(setting_warnings(config, Layout(), memory_options(config, "fastest", "cpu")))


@pytest.mark.parametrize(
    ("keys", "warning", "mended"),
    [
        ("model.model_type=qwen3_5_text", "no layer has softmax", "model.full_attention_interval=2"),
        ("model.model_type=deepseek_v3 model.num_key_value_heads=null", "no experts", "model.first_k_dense_replace=1"),
    ],
)
def test_a_model_too_shallow_for_its_familys_layers_is_named(keys, warning, mended):
    assert warning in warnings_of(keys) and not warnings_of(f"{keys} {mended}")


def test_gpt_oss_slides_by_default():
    assert [layer.mixer.window for layer in load_config("tiny", ["model.model_type=gpt_oss"]).model.spec.layers] == [
        128,
        None,
    ]


def test_a_multimodal_type_points_to_its_language_model():
    with pytest.raises(Refusal, match="its language model is qwen3_5_moe_text"):
        load_config("tiny", ["model.model_type=qwen3_5_moe"])
