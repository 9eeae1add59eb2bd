import errno
import json
import os
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from ithaca.engine.checkpoint import boxes
from ithaca.engine.config.model import ModelConfig
from ithaca.engine.export.weights import ExportedWeights
from ithaca.engine.weights.megatron import MegatronWeights, is_megatron_checkpoint
from ithaca.engine.weights.megatron_arguments import model_arguments
from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.tools.cli import export
from tests.ranks import run_ranks

from .helpers import blank, cut, flip, shard
from .oracles import (
    SIZES,
    TOKENS,
    gpt_model,
    load_in_megatron,
    megatron_logits,
    megatron_on_cpu,
    random_weights,
    reference_logits,
    save_run,
)
from .test_format_1_damage import Payload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
    "qwen2": {"rope_scaling": YARN, "max_position_embeddings": 256},
    "qwen3": {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    "mistral": {"sliding_window": 6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
}
MODELS = {
    f"{family}{'-tied' * tied}": SIZES | {"model_type": family, "tie_word_embeddings": tied} | settings
    for family, settings in FAMILIES.items()
    for tied in (False, True)
} | {"biases": SIZES | {"model_type": "llama", "attention_bias": True, "mlp_bias": True}}


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def _save_all(folder):
    for name, model in MODELS.items():
        save_run(folder / name, model, {"tokenizer": "bytes"}, tp=2)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    run_ranks(2, _save_all, folder := tmp_path_factory.mktemp("runs"))
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a tiny model take the paths of a large one: many blocks a tensor, and many files."""
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 1500)
    monkeypatch.setattr("ithaca.engine.export.weights.SHARD_BYTES", 20_000)


@pytest.fixture
def megatron(one_rank, monkeypatch):
    with megatron_on_cpu(monkeypatch):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_exports_give_the_same_logits(runs, name, tmp_path, small_parts, megatron):
    expected = reference_logits(MODELS[name], random_weights(MODELS[name]))
    export(runs / name, tmp_path / "hf", "hf", None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values()) and len(list(tmp_path.glob("hf/*.safetensors"))) > 1
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == name.endswith("tied")
    assert torch.equal(model(TOKENS).logits, expected)

    export(runs / name / "checkpoints/step-000001", tmp_path / "megatron", "megatron", None)
    assert len(list(tmp_path.glob("megatron/release/*_0.distcp"))) > 1
    assert_same_logits(megatron_logits(load_in_megatron(tmp_path / "megatron")), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_byte_tokenizer_is_exported_as_a_real_one(runs, family, tmp_path):
    export(runs / family, tmp_path, "hf", None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer("Ithaca, Ἰθάκη 123\n").input_ids == list("Ithaca, Ἰθάκη 123\n".encode())
    text = "".join(map(chr, range(2048))) + " a . b  e\u0301 \U0001f9ed\r\n<|endoftext|>"
    assert tokenizer(text).input_ids == list(text.encode()) and tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 256 == json.loads((tmp_path / "config.json").read_text())["eos_token_id"]
    assert len(tokenizer) == 257


@pytest.mark.parametrize("key", ["data.tokenizer", "model.hf"])
def test_the_runs_tokenizer_is_copied_or_its_absence_named(one_rank, tmp_path, key, monkeypatch):
    (source := tmp_path / "tokenizer").mkdir()
    Tokenizer(models.WordLevel({"a": 0, "word": 1}, "a")).save(str(source / "tokenizer.json"))
    model, data = (
        ({"hf": "other"}, {"tokenizer": str(source)}) if key == "data.tokenizer" else ({"hf": str(source)}, {})
    )
    save_run(tmp_path / "run", MODELS["llama"] | model, data)
    export(tmp_path / "run", tmp_path / "with", "hf", None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "with")("word").input_ids == [1]
    shutil.rmtree(source)
    monkeypatch.setattr(ExportedWeights, "read", None)  # The refusal comes before any weight is read.
    for format in ("hf", "megatron"):
        with pytest.raises(Refusal, match=f"{key}: there is no file.*--tokenizer none"):
            export(tmp_path / "run", tmp_path / "without", format, None)
    monkeypatch.undo()
    export(tmp_path / "run", tmp_path / "without", "hf", None, "none")
    export(tmp_path / "run", tmp_path / "named", "hf", None, str(tmp_path / "with"))
    assert [path.parent.name for path in sorted(tmp_path.glob("*/tokenizer.json"))] == ["named", "with"]


@pytest.mark.parametrize(("asked", "dtype"), [(None, torch.bfloat16), ("fp32", torch.float32), ("fp16", torch.half)])
def test_the_dtype_is_the_runs_unless_given(one_rank, tmp_path, asked, dtype):
    save_run(tmp_path / "run", MODELS["qwen3"], dtype="bf16")
    expected = {name: weight.to(dtype) for name, weight in random_weights(MODELS["qwen3"]).items()}
    export(tmp_path / "run", tmp_path / "hf", "hf", asked)
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), expected, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").dtype == dtype
    export(tmp_path / "run", tmp_path / "megatron", "megatron", asked)
    expected = {name: weight.float() for name, weight in expected.items()}
    torch.testing.assert_close(read_whole_model(tmp_path / "megatron", MODELS["qwen3"]), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ("peft", None), "--format peft is for adapters"),
        ({}, ("gguf", None), "--format gguf is unknown"),
        ({}, ("hf", "int8"), "--dtype int8 is unknown"),
        ({"attention_bias": True}, ("megatron", None), "model.attention_bias=True with model.mlp_bias=False"),
        ({"rope_scaling": LLAMA3}, ("megatron", None), "model.rope_scaling=.*llama3"),
        ({"model_type": "qwen3", "mlp_bias": True}, ("hf", None), "model.mlp_bias"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(one_rank, tmp_path, changes, arguments, message):
    save_run(tmp_path / "run", SIZES | changes)
    with pytest.raises(Refusal, match=message):
        export(tmp_path / "run", tmp_path / "out", *arguments)
    assert os.listdir(tmp_path) == ["run"]


def test_peft_without_adapters_is_refused_before_any_shard_is_read(one_rank, tmp_path):
    save_run(tmp_path / "run", SIZES)
    flip(shard(tmp_path / "run/checkpoints/step-000001"))
    with pytest.raises(Refusal, match="--format peft is for adapters"):
        export(tmp_path / "run", tmp_path / "out", "peft", None)


@pytest.mark.parametrize("format", ["hf", "megatron"])
def test_an_export_is_whole_or_absent_and_replaces_nothing(runs, tmp_path, format, monkeypatch):
    (tmp_path / "mine").write_text("mine")
    for target in (tmp_path, tmp_path / "mine"):
        with pytest.raises(Refusal, match="is not an empty folder"):
            export(runs / "llama", target, format, None)
    damaged = shutil.copytree(runs / "llama/checkpoints/step-000001", tmp_path / "damaged")
    flip(shard(damaged))
    with pytest.raises(Refusal, match=r"shard-00000-\w+\.bin does not match its checksum"):
        export(damaged, tmp_path / "out", format, None)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Failure, match="could not be written: No space left"):
        export(runs / "llama", tmp_path / "out", format, None)
    assert sorted(os.listdir(tmp_path)) == ["damaged", "mine"] and (tmp_path / "mine").read_text() == "mine"


def read_whole_model(path, model):
    """Put together from what six ranks read."""
    architecture = ModelConfig(**model)
    whole = {name: torch.full(shape, torch.nan) for name, shape in architecture.parameter_shapes().items()}
    for rank in range(6):
        MegatronWeights(path).read(pieces := blank(cut(whole, tp=2, rank=rank, world=6)), architecture)
        for name, piece in pieces.items():
            whole[name][piece.slices] = piece.data
    return whole


def save_from_megatron(model, folder, **metadata):
    from megatron.core import dist_checkpointing, parallel_state

    arguments = model_arguments(ModelConfig(**model))
    arguments["GPTModel"]["vocab_size"] = 384  # padded, as Megatron-LM does
    gpt, generator = gpt_model(arguments), torch.Generator().manual_seed(2)
    for name, parameter in gpt.named_parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator) + ("norm" in name)
    folder.mkdir(parents=True)
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    moment = dist_checkpointing.ShardedTensor.from_rank_offsets("optimizer.state.exp_avg.x", torch.ones(3))
    state = {"model": gpt.sharded_state_dict(metadata=metadata), "optimizer": moment, "iteration": 20}
    dist_checkpointing.save(state, str(folder))
    return megatron_logits(gpt)[..., : model["vocab_size"]]


@pytest.mark.parametrize(("name", "layers_apart"), [("qwen2", False), ("qwen3-tied", False), ("biases", True)])
def test_what_megatron_wrote_gives_its_logits(megatron, tmp_path, small_parts, name, layers_apart):
    expected = save_from_megatron(MODELS[name], tmp_path / "iter_0000020", non_homogeneous_layers=layers_apart)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20\r\n", encoding="utf-8-sig")
    assert is_megatron_checkpoint(tmp_path) and is_megatron_checkpoint(tmp_path / "iter_0000020")
    weights = read_whole_model(tmp_path, MODELS[name])
    assert_same_logits(reference_logits(MODELS[name], weights), expected)
    first_layer = read_whole_model(tmp_path, MODELS[name] | {"num_hidden_layers": 1, "layer_types": None})
    assert all(torch.equal(weight, weights[name]) for name, weight in first_layer.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "linear_qkv.bias, which the model would drop"),
        ({"tie_word_embeddings": True}, "output_layer.weight, which the model would drop"),
        ({"num_hidden_layers": 3}, r"layer_norm_weight has shape \[2, 24\], but the model needs \[3, 24\]"),
        ({"vocab_size": 264}, r"word_embeddings.weight has shape \[263, 24\]"),
        ({"mlp_bias": True}, "has no tensor decoder.layers.mlp.linear_fc1.bias"),
    ],
)
def test_a_megatron_checkpoint_of_another_model_is_refused(runs, tmp_path, changes, message):
    export(runs / "qwen2", tmp_path, "megatron", None)
    with pytest.raises(Refusal, match=message):
        read_whole_model(tmp_path, MODELS["qwen2"] | changes)


def test_a_megatron_checkpoint_that_is_damaged_hostile_or_older_is_refused(runs, tmp_path):
    export(runs / "qwen2", folder := tmp_path / "out", "megatron", None)
    assert not is_megatron_checkpoint(runs / "qwen2") and not is_megatron_checkpoint(tmp_path / "nowhere")
    for name, content, message in [
        (
            "release/__0_0.distcp",
            (folder / "release/__0_0.distcp").read_bytes()[:-1],
            r"__0_0\.distcp .* ends too soon",
        ),
        ("release/.metadata", pickle.dumps(Payload(tmp_path / "ran")), r"\.metadata .* would run posix\.mkdir"),
        ("release/metadata.json", b'{"sharded_backend": "zarr"}', "format `zarr`"),
        ("latest_checkpointed_iteration.txt", b"7", "iter_0000007, which is missing"),
    ]:
        (folder / name).write_bytes(content)
        with pytest.raises(Refusal, match=message):
            read_whole_model(folder, MODELS["qwen2"])
    assert not (tmp_path / "ran").exists()
