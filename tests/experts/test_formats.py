"""Models with experts come from Transformers' files and go back to them, and to PEFT's, computing the same."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ithaca.engine.checkpoint import boxes
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.export.export import export
from ithaca.engine.weights import base_identity
from ithaca.engine.weights.base import Base
from ithaca.engine.weights.inheritance import inherit
from ithaca.engine.weights.mathematics import check_same_shapes
from ithaca.models import hf_weights
from ithaca.models.architecture import Architecture
from ithaca.models.hf_config import read_hf_config, to_hf_config
from ithaca.models.ops.rotary import Rotary
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.pieces import Piece
from tests.engine.runs import column, rank_train, run_config, stored
from tests.oracle import LOSS_TOLERANCE, loud_weights, make_config
from tests.ranks import run_ranks

from .reference import BIAS, GLM, MIXTRAL, MODELS, QWEN, hf_model

TEXT = "Keep Ithaca always in your mind."  # It is the whole corpus, so that every step has the same batch.
IDS = torch.tensor([[*TEXT.encode(), 256]])
MTP = {f"model.layers.3.{name}.weight": torch.ones(2) for name in ("enorm", "hnorm", "eh_proj", "input_layernorm")}
WIDE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
RUNS = {name: (name, {}) for name in MODELS} | {
    "all": ("glm4_moe", {"rank": 3, "alpha": 5}),
    "dense": ("glm4_moe", {"rank": 3, "targets": ["gate_proj", "down_proj"]}),
    "experts": ("mixtral", {"rank": 2, "targets": ["experts.gate_up_proj"]}),
    "nf4": ("qwen3_moe", {"rank": 3, "quantize": "nf4"}),
}


def publish(folder, model, fused=False, extra=None, **options):
    config = make_config(model=model | {"vocab_size": 257, "eos_token_id": 256})
    reference = hf_model(config, loud_weights(config))
    reference.save_pretrained(folder, save_original_format=not fused, **options)
    if extra:
        save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    return reference


def pretrained(folder, **changes):
    return read_hf_config(folder) | {"hf": str(folder), "init": "pretrained"} | changes


def base_of(folder, **changes):
    return Base(config_from_dict({"model": pretrained(folder, **changes)}).model, 0)


def read_in_shards(base):
    """Puts together what 3 × 5 ranks read. Some have part of an expert, and some nothing."""
    whole = {name: torch.full(shape, torch.nan) for name, shape in base.model.parameter_shapes().items()}
    for rank in range(15):
        pieces = {}
        for name, param in base.model.spec.params.items():
            box = param.spans(3, rank % 3, 5, rank // 3)
            data = whole[name][tuple(slice(span.start, span.stop) for span in box)]
            pieces[name] = Piece(data, tuple(span.start for span in box), param.shape)
        base.fill(pieces)
    return whole


def train_all(configs):
    return [rank_train(config) for config in configs]


def tuning(folder, name, family, **sections):
    settings = {
        "model": pretrained(folder / "published" / family),
        "data": {"train": str(folder / "text.jsonl"), "tokenizer": "bytes", "seq_len": 32},
        "train": {"steps": 3, "global_batch": 2, "micro_batch": 1},
        "optimizer": {"lr": 0.01, "warmup_steps": 0},
        "checkpoint": {"every": 2},
        "parallel": {"ep": 2},
    }
    return run_config(
        folder, name, **{key: settings.get(key, {}) | sections.get(key, {}) for key in settings | sections}
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each family is tuned whole, and with adapters, at ep2."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
    publish(folder / "published/qwen3_moe", QWEN | WIDE | {"mlp_only_layers": [0]}, max_shard_size="100KB")
    publish(folder / "published/mixtral", MIXTRAL)
    publish(folder / "published/glm4_moe", GLM | {"moe_intermediate_size": 12}, extra=MTP)
    configs = [tuning(folder, name, family, lora=lora) for name, (family, lora) in RUNS.items()]
    return folder, dict(zip(RUNS, run_ranks(2, train_all, configs)[0], strict=True))


@pytest.fixture
def small_blocks(monkeypatch):
    """An expert takes several blocks, and a model several files."""
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 1500)
    monkeypatch.setattr("ithaca.engine.export.weights.SHARD_BYTES", 100_000)


def assert_has_the_loss(model, run, step):
    assert model(IDS, labels=IDS).loss.item() == pytest.approx(column(run, "loss")[step], rel=0, abs=LOSS_TOLERANCE)


def exported(runs, name, folder, format, dtype=None):
    export(runs[0] / name / "checkpoints/step-000002", folder, format, dtype, (notes := []).append)
    return "\n".join(notes)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", MODELS)
def test_the_first_loss_is_the_pretrained_models(runs, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs[0] / "published" / family)
    assert_has_the_loss(model, runs[0] / family, 0)


@pytest.mark.parametrize(
    ("name", "format"), [*((name, "hf") for name in RUNS), ("mixtral", "hf-fused"), ("all", "hf-fused")]
)
def test_an_export_has_the_loss_that_the_run_had_next(runs, name, format, tmp_path, small_blocks):
    exported(runs, name, tmp_path, format)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and column(runs[0] / name, "loss")[2] < column(runs[0] / name, "loss")[0] - 0.01
    assert_has_the_loss(model, runs[0] / name, 2)
    names = tensors_in(runs[0] / "published" / RUNS[name][0]).keys() - MTP.keys()
    assert tensors_in(tmp_path).keys() == (names if format == "hf" else model.state_dict().keys())


@pytest.mark.filterwarnings("error:.*(missing adapter keys|no parameter was matched|no module was matched)")
@pytest.mark.parametrize("name", [name for name in RUNS if name not in MODELS])
def test_peft_loads_the_trained_adapters_and_adds_none(runs, name, tmp_path, small_blocks):
    import peft

    exported(runs, name, tmp_path, "peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert_has_the_loss(model, runs[0] / name, 2)
    assert tensors_in(tmp_path).keys() == peft.get_peft_model_state_dict(model).keys()
    assert (tmp_path / "base").exists() == (name == "nf4")


def test_the_routing_bias_is_never_rounded(runs, tmp_path):
    folder, name, train = runs[0], f"model.layers.1.mlp.gate.{BIAS}", {"dtype": "bf16", "global_batch": 4}
    published = tensors_in(folder / "published/glm4_moe")[name]
    first = tuning(folder, "bf16", "glm4_moe", train=train | {"steps": 2})
    adapters = tuning(folder, "bf16-lora", "glm4_moe", train=train | {"steps": 2}, lora={"rank": 2})
    run_ranks(2, train_all, [first, adapters])
    [output] = run_ranks(4, train_all, [tuning(folder, "bf16", "glm4_moe", train=train, parallel={"ep": 4})])[0]
    trained = stored(folder / "bf16")[0][f"weights/{name}"]
    assert "resumed from" in output and 0 < (trained - published).abs().max() < 0.0031
    for run, expected in ("bf16", trained), ("bf16-lora", published):
        export(folder / run, tmp_path / run, "hf", "bf16", (notes := []).append)
        tensors = tensors_in(tmp_path / run)
        assert {tensor.dtype for key, tensor in tensors.items() if BIAS not in key} == {torch.bfloat16}
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / run).state_dict()
        for bias in tensors[name], loaded[name]:
            torch.testing.assert_close(bias, expected, rtol=0, atol=0)
        assert not torch.equal(expected, expected.bfloat16().float()) and "model.layers.3.*" in notes[-1]


def test_a_prediction_layer_is_named_at_the_start_and_in_the_export(runs, tmp_path):
    assert "leaves out: model.layers.3.* (multi-token prediction" in runs[1]["glm4_moe"]
    assert "lacks the pretrained model's model.layers.3.*" in exported(runs, "glm4_moe", tmp_path, "hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path).num_mtp_layers == 0


def test_a_real_layer_is_not_dropped_beside_a_prediction_layer(runs, tmp_path):
    folder = shutil.copytree(runs[0] / "published/glm4_moe", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(Refusal, match="have 3 layers, and the model would drop all but 2"):
        base_of(folder).fill({})


def test_a_file_with_only_a_prediction_layer_need_not_be_there(tmp_path):
    reference = publish(tmp_path, GLM, max_shard_size="50KB")
    index = json.loads((path := tmp_path / hf_weights.INDEX_FILE).read_text())
    path.write_text(json.dumps({"weight_map": index["weight_map"] | dict.fromkeys(MTP, "mtp.safetensors")}))
    torch.testing.assert_close(read_in_shards(base_of(tmp_path)), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_each_rank_reads_its_boxes(tmp_path, family, fused, monkeypatch):
    monkeypatch.setattr(hf_weights, "_MAPPED_BYTES", 5000)
    reference = publish(tmp_path, MODELS[family], fused)
    assert any(name.endswith("experts.down_proj") for name in tensors_in(tmp_path)) == fused
    torch.testing.assert_close(read_in_shards(base_of(tmp_path)), reference.state_dict(), rtol=0, atol=0)


def test_a_base_is_identified_in_small_reads_of_files_that_are_listed_once(tmp_path, monkeypatch):
    sizes, listings, fill, list_tensors = [], [], Base.fill, hf_weights._list_tensors
    monkeypatch.setattr(base_identity, "BLOCK_VALUES", 500)
    monkeypatch.setattr(hf_weights, "_list_tensors", lambda *args: listings.append(1) or list_tensors(*args))
    monkeypatch.setattr(
        Base, "fill", lambda base, pieces: sizes.extend(p.data.numel() for p in pieces.values()) or fill(base, pieces)
    )
    found = []
    for fused in False, True:
        publish(tmp_path / str(fused), MIXTRAL, fused)
        found.append(base_identity.identify_base(base_of(tmp_path / str(fused)), None, base_identity.Team()))
    assert found[0] == found[1] and len(listings) == 2
    assert max(sizes) <= 16 * base_of(tmp_path / "True").model.hidden_size


@pytest.mark.parametrize(
    ("without", "extra", "changes", "message"),
    [
        ("1.block_sparse_moe.experts.2.", None, {}, r"lacks model.layers.1.block_sparse_moe.experts.2: .*copy the"),
        ("experts.2.w3", None, {}, r"has no tensor model.layers.0.block_sparse_moe.experts.2.w3.weight"),
        (None, None, {"num_local_experts": 3}, r"holds .*experts.3: it has 4 experts there, and the model has 3; give"),
        (None, None, {"intermediate_size": 8}, r"experts.0.w1.weight has shape \[24, \d+\], but the model needs \[8, "),
        (None, "model.layers.1.mlp.experts.down_proj", {}, r"both fused experts \(model.layers.1.mlp.experts.down_"),
    ],
)
def test_other_experts_are_refused(runs, tmp_path, without, extra, changes, message):
    folder = shutil.copytree(runs[0] / "published/mixtral", tmp_path / "model")
    tensors = {name: x.clone() for name, x in tensors_in(folder).items() if not without or without not in name}
    save_file(tensors | ({extra: torch.ones(1)} if extra else {}), folder / "model.safetensors")
    with pytest.raises(Refusal, match=message):
        base_of(folder, **changes).fill({})


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("family", "given"),
    [
        *((family, {}) for family in MODELS),
        ("qwen3_moe", {"num_local_experts": 16, "decoder_sparse_step": 2, "mlp_only_layers": [3], "head_dim": 128}),
        ("qwen3_moe", {"num_experts": 16, "use_sliding_window": True, "max_window_layers": 9, "norm_topk_prob": True}),
        ("qwen3_moe", {"sliding_window": 7, "shared_expert_intermediate_size": 0, "output_router_logits": True}),
        ("mixtral", {"num_experts": 4, "sliding_window": 7, "router_jitter_noise": 0.0}),
        ("glm4_moe", {"num_local_experts": 16, "num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}),
        ("glm4_moe", {"partial_rotary_factor": None, "sliding_window": 7}),
        ("glm4_moe", {"partial_rotary_factor": 0.25, "rope_scaling": YARN}),
        ("glm4_moe", {"partial_rotary_factor": 1.0, "rope_parameters": YARN | {"partial_rotary_factor": 0.75}}),
        ("glm4_moe", {"rope_scaling": YARN, "rope_parameters": {"partial_rotary_factor": 0.25}}),
    ],
    ids=str,
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, given):
    given = {"model_type": family, "num_hidden_layers": 4} | ({"head_dim": 128} if family == "glm4_moe" else {}) | given
    (tmp_path / "config.json").write_text(json.dumps(given))
    ours = Architecture(**read_hf_config(tmp_path))
    for config in given, to_hf_config(ours, "bf16"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        theirs = transformers.AutoConfig.from_pretrained(tmp_path)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(theirs)
        assert {name: tuple(x.shape) for name, x in model.state_dict().items()} == ours.parameter_shapes()
        for key in set(ours.family_keys) - set(Architecture.model_fields) - {"partial_rotary_factor"}:
            assert getattr(ours, key) == getattr(theirs, key), key
        assert (ours.rms_norm_eps, ours.window(0)) == (
            theirs.rms_norm_eps,
            (family != "glm4_moe" and theirs.sliding_window) or None,
        )
        cos = type(model.model.rotary_emb)(theirs)(torch.ones(1), torch.arange(50)[None])[0][0]
        tables = Rotary(ours.rope, 50, torch.device("cpu")).tables(torch.arange(50))
        torch.testing.assert_close(tables[0][:, 0].repeat(1, 2), cos, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "router_jitter_noise", 0.01),
        ("qwen3_moe", "partial_rotary_factor", 0.5),
        ("qwen3_moe", "shared_expert_intermediate_size", 8),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe", "moe_layer_freq", 2),
    ],
)
def test_what_ithaca_cannot_compute_is_refused_by_name(tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "head_dim": 128, key: value}))
    with pytest.raises(Refusal, match=f"{key}=.*Ithaca does not have it"):
        read_hf_config(tmp_path)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (QWEN, {"num_experts": 2, "num_experts_per_tok": 1}),
        (QWEN, {"moe_intermediate_size": 8}),
        (QWEN, {"mlp_only_layers": [1]}),
        (MIXTRAL, {"num_local_experts": 8}),
        (GLM, {"n_routed_experts": 10, "n_group": 5}),
        (GLM, {"n_shared_experts": 1}),
    ],
)
def test_other_experts_than_a_checkpoints_are_refused_by_their_key(model, changes):
    trained, changed = (make_config(model=each).model for each in (model, model | changes))
    with pytest.raises(Refusal, match=f"model.{next(iter(changes))} is .*, but it was trained with"):
        check_same_shapes(changed, trained, "it", "", may_grow=False)


def test_routing_goes_with_the_weights(runs):
    model = {"init": str(runs[0] / "glm4_moe"), "num_experts_per_tok": 1, "routed_scaling_factor": 1.0}
    config, notes = inherit(tuning(runs[0], "next", "glm4_moe", model=model))
    assert (config.model.num_experts_per_tok, config.model.routed_scaling_factor) == (3, 2.5)
    assert any(note.startswith("kept: model.num_experts_per_tok: 3") for note in notes)
