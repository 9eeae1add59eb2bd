"""A Megatron checkpoint says what its weights compute."""

import argparse
import collections
import io
import json
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.config.model import ModelConfig
from ithaca.engine.weights.inheritance import inherit
from ithaca.engine.weights.megatron_architecture import stored_architecture
from ithaca.engine.weights.megatron_arguments import model_arguments
from ithaca.parallel_state.errors import Refusal

from .oracles import reference_logits
from .test_export import MODELS, assert_same_logits, megatron, read_whole_model, save_from_megatron  # noqa: F401
from .test_format_1_damage import Payload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

# As Megatron-LM stores them, with some of the objects that it keeps among them.
ARGUMENTS = {
    "num_attention_heads": 6,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 8,
    "norm_epsilon": 0.01,
    "rotary_base": 500,
    "rotary_percent": 1.0,
    "max_position_embeddings": 96,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "window_size": None,
    "params_dtype": torch.bfloat16,
    "exit_signal": signal.SIGTERM,
    "others": [{1, 2}, b"bytes", collections.deque([1]), torch.ones(2), {3: 4}],
}
SHAPES = {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 20, "tie_word_embeddings": True}
SHAPES |= {"attention_bias": False, "mlp_bias": False}
STATED = SHAPES | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.01}
STATED |= {"rope_theta": 500, "max_position_embeddings": 96}
STATED |= dict.fromkeys(("rope_scaling", "sliding_window", "layer_types"))


def save(folder, arguments=None, among_the_tensors=False):
    state = {"args": argparse.Namespace(**arguments)} if arguments else {}
    tensors = {"embedding.word_embeddings.weight": (384, 24), "decoder.layers.mlp.linear_fc2.weight": (2, 24, 20)}
    tensors = {key: torch.zeros(shape) for key, shape in tensors.items()}
    if among_the_tensors:
        torch.save([state], content := io.BytesIO())
        tensors["common_state/shard_0_1"] = content
    else:
        torch.save(state, folder / "common.pt")

    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value

    dcp.save(tensors, checkpoint_id=folder, planner=Planner(), no_dist=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    return folder


@pytest.mark.parametrize("among_the_tensors", [False, True])
def test_megatron_lms_arguments_are_read_and_none_is_run(tmp_path, among_the_tensors):
    save(tmp_path, ARGUMENTS | {"hook": Payload(tmp_path / "ran")}, among_the_tensors)
    assert stored_architecture(tmp_path) == STATED and not (tmp_path / "ran").exists()


def test_without_arguments_the_tensors_give_the_layers(tmp_path):
    assert stored_architecture(save(tmp_path)) == SHAPES
    model = SHAPES | {"vocab_size": 384, "num_attention_heads": 6, "init": str(tmp_path), "rope_theta": 500}
    with pytest.raises(Refusal, match=r"stores no arguments\. Set model\.rms_norm_eps to"):
        inherit(config_from_dict({"model": model}))
    assert inherit(config_from_dict({"model": model | {"rms_norm_eps": 0.01}})).config.model.rope_theta == 500


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"group_query_attention": False, "num_query_groups": 1}, "num_key_value_heads", 6),
        ({"window_size": (4, 0)}, "sliding_window", 5),
        ({"window_size": (4, 0), "window_attn_skip_freq": 2}, "layer_types", ["sliding_attention", "full_attention"]),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32}, "factor", 32),
        ({"rotary_seq_len_interpolation_factor": 4}, "rope_type", "linear"),
        ({"position_embedding_type": "yarn", "rotary_scaling_factor": 4, "mscale": 0}, "attention_factor", 1),
    ],
)
def test_megatron_lms_own_names(tmp_path, changes, field, value):
    stated = stored_architecture(save(tmp_path, ARGUMENTS | changes))
    assert (stated | (stated["rope_scaling"] or {}))[field] == value


@pytest.mark.parametrize(
    "changes",
    [
        {"rotary_interleaved": True},
        {"rotary_percent": 0.5},
        {"apply_layernorm_1p": True},
        {"swiglu": False},
        {"position_embedding_type": "none"},
        {"no_rope_freq": [0, 1]},
        {"softmax_scale": 0.125},
        {"window_size": (4, 4)},
    ],
    ids=str,
)
def test_mathematics_that_ithaca_lacks_is_refused_by_name(tmp_path, changes):
    with pytest.raises(Refusal, match=f"trained with {next(iter(changes))}="):
        stored_architecture(save(tmp_path, ARGUMENTS | changes))


def test_megatron_bridges_config_is_read(tmp_path):
    heads = {"num_attention_heads": 6, "num_query_groups": 2, "kv_channels": 8, "layernorm_epsilon": 0.01}
    model = {"rotary_base": 500, "seq_length": 96, "activation_func": {"_target_": "torch.nn.functional.silu"}}
    (save(tmp_path) / "run_config.yaml").write_text(yaml.dump({"model": model | {"transformer": heads}}))
    assert stored_architecture(tmp_path) == STATED
    (tmp_path / "run_config.yaml").write_text(yaml.dump({"model": model | {"position_embedding_type": "yarn"}}))
    with pytest.raises(Refusal, match="YaRN, but does not store its settings"):
        stored_architecture(tmp_path)
    model["activation_func"]["_target_"] = "torch.nn.functional.gelu"
    (tmp_path / "run_config.yaml").write_text(yaml.dump({"model": model | heads}))
    with pytest.raises(Refusal, match="activation_func='gelu'"):
        stored_architecture(tmp_path)


@pytest.mark.parametrize(("name", "content"), [("common.pt", b"PK"), ("gpt_model.json", b"[]")])
def test_damaged_arguments_are_refused(tmp_path, name, content):
    (save(tmp_path) / name).write_bytes(content)
    with pytest.raises(Refusal, match=r"corrupt|damaged"):
        stored_architecture(tmp_path)


@pytest.mark.parametrize(("name", "apart"), [("llama", False), ("qwen2", True), ("qwen3", False), ("mistral", False)])
def test_the_stated_model_gives_megatrons_logits(megatron, tmp_path, name, apart):  # noqa: F811
    expected = save_from_megatron(MODELS[name], folder := tmp_path / "saved", non_homogeneous_layers=apart)
    (folder / "gpt_model.json").write_text(json.dumps(model_arguments(ModelConfig(**MODELS[name]))))
    stated = {key: value for key, value in stored_architecture(folder).items() if value is not None}
    model = {"model_type": "mistral" if "sliding_window" in stated else "llama"} | stated
    if scaling := model.get("rope_scaling"):
        model["rope_scaling"] = {key: value for key, value in scaling.items() if value is not None}
    assert_same_logits(reference_logits(model, read_whole_model(folder, model)), expected)
