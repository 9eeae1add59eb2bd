"""Whole runs of the hybrids, DeepSeek-V3 and gpt-oss: resuming, stages, `eval`, `verify`, bf16 and FP8."""

import contextlib
import io
import json
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.cut import cut_to_fit
from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.export.export import export
from ithaca.engine.job.job import Job
from ithaca.engine.plan.estimate import one_rank_bytes
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.training.loop import train
from ithaca.engine.weights.inheritance import inherit
from ithaca.engine.weights.source import ResumeSource
from ithaca.models.mixers.gated_delta import GatedDelta
from ithaca.parallel_state import Layout, Refusal
from ithaca.tools.weights import resolved
from tests.engine.evaluation.references import losses_by_token, write_source
from tests.engine.evaluation.test_evaluate import rank_evaluate
from tests.engine.runs import column, run_config, stored
from tests.oracle import LOSS_TOLERANCE, MODEL, copied, joined, rank_job
from tests.ranks import run_ranks

from .published import publish
from .reference import DEEPSEEK, GPT_OSS, MODELS, NEXT, QWEN

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SHALLOW = {"num_hidden_layers": 2}
RUNS = {"qwen3_5_text": QWEN | SHALLOW, "deepseek_v3": DEEPSEEK, "gpt_oss": GPT_OSS}
# FP8 needs widths that are multiples of 16 on each rank.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
WIDE_EXPERTS = {"moe_intermediate_size": 32}
WIDE_LINEAR = WIDE | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
WIDE_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
WIDE_MODELS = {
    "qwen3_5_text": QWEN | WIDE_LINEAR,
    "qwen3_next": NEXT | WIDE_LINEAR | WIDE_EXPERTS | {"shared_expert_intermediate_size": 32},
    "deepseek_v3": DEEPSEEK | WIDE | WIDE_EXPERTS | WIDE_LATENT,
    "gpt_oss": GPT_OSS | WIDE,
}


def config_of(folder, name, model, **sections):
    sections["train"] = {"steps": 4, "global_batch": 2, "micro_batch": 1} | sections.get("train", {})
    return run_config(folder, name, model=MODEL | model, **sections)


def rank_train(configs):
    """Returns the weights and moments with which each run began."""
    began, compute = {}, Trainer.compute_gradients

    def noting(trainer, *arguments):
        began.setdefault(config.run.dir, copied(trainer.state_pieces()))
        return compute(trainer, *arguments)

    with mock.patch.object(Trainer, "compute_gradients", noting), contextlib.redirect_stdout(io.StringIO()):
        for config in configs:
            began.pop(config.run.dir, None)
            train(config, rank_job(config))
    return began


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each model trains for 4 steps at tp2. A copy of the run goes back to step 2, and on from there at ring2."""
    folder = tmp_path_factory.mktemp("runs")
    saving = {"checkpoint": {"every": 2}}
    run_ranks(2, rank_train, [config_of(folder, name, RUNS[name], parallel={"tp": 2}, **saving) for name in RUNS])
    configs = []
    for name, model in RUNS.items():
        shutil.copytree(folder / name, folder / f"{name}-resumed", ignore=shutil.ignore_patterns("step-000004"))
        parallel = {"ring": 2, "ep": 2 if "num_experts_per_tok" in model else 1}
        configs.append(config_of(folder, f"{name}-resumed", model, parallel=parallel, **saving))
    return folder, run_ranks(2, rank_train, configs)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_on_another_layout(runs, name):
    folder, by_rank = runs
    began = joined([rank[str(folder / f"{name}-resumed")] for rank in by_rank])
    torch.testing.assert_close(began, stored(folder / name / "checkpoints/step-000002")[0], rtol=0, atol=0)
    for key in "loss", "grad_norm":
        assert column(folder / f"{name}-resumed", key) == pytest.approx(column(folder / name, key), rel=1e-5)


@pytest.mark.slow
def test_eval_gives_transformers_loss(runs, tmp_path):
    documents = write_source(tmp_path / "valid", [40, 9, 25], 0)
    keys = [f"data.valid={tmp_path / 'valid'}", "parallel.tp=1", "parallel.sp=2"]
    configs = [resolved(str(runs[0] / name), [*keys, f"eval.dir={tmp_path / name}"], 2) for name in RUNS]
    run_ranks(2, rank_evaluate, configs)
    for name in RUNS:
        export(runs[0] / name, tmp_path / f"{name}-hf", "hf", None, print)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / f"{name}-hf", experts_implementation="eager"
        )
        expected = pytest.approx(losses_by_token(model, documents, 32)[:, 1].mean(), abs=LOSS_TOLERANCE, rel=0)
        assert json.loads((tmp_path / name / "results.json").read_text())["loss"] == expected, name


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_text", {"partial_rotary_factor": 0.5}),
        ("deepseek_v3", {"rope_interleave": False, "routed_scaling_factor": 1.0, "rope_scaling": None}),
        ("gpt_oss", {"swiglu_limit": 7.0, "sliding_window": None}),
    ],
)
def test_a_stage_keeps_its_weights_mathematics(runs, name, changes):
    trained = config_of(runs[0], name, RUNS[name]).model
    config, notes = inherit(config_of(runs[0], "next", RUNS[name] | changes | {"init": str(runs[0] / name)}))
    assert config.model.spec == trained.spec
    assert all(any(note.startswith(f"kept: model.{key}") for note in notes) for key in changes)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss"])
def test_a_stage_may_extend_the_context(runs, name):
    model = RUNS[name] | {"init": str(runs[0] / name), "rope_scaling": YARN}
    assert inherit(config_of(runs[0], "next", model, data={"seq_len": 64})).config.model.rope_scaling.factor == 4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_text", {"full_attention_interval": 1}),
        ("qwen3_5_text", {"full_attention_layers": [0]}),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_key_head_dim": 16}),  # No weight changes its shape.
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}),
        ("deepseek_v3", {"q_lora_rank": None}),
        ("deepseek_v3", {"qk_rope_head_dim": 6}),
        ("gpt_oss", {"num_local_experts": 8}),
    ],
    ids=str,
)
def test_a_stage_with_other_tensors_is_refused_by_their_key(runs, name, changes):
    config = config_of(runs[0], "next", RUNS[name] | changes | {"init": str(runs[0] / name)})
    with pytest.raises(Refusal, match=f"model.{next(iter(changes))} is .*, but .* was trained with"):
        ResumeSource.find(inherit(config).config, None, open_checkpoint)


@pytest.mark.parametrize(
    "model", [QWEN | {"full_attention_layers": [0, 2]}, NEXT, GPT_OSS], ids=lambda m: m["model_type"]
)
def test_a_depth_on_the_command_line_keeps_the_first_layers(tmp_path, model):
    publish(tmp_path, model | {"num_hidden_layers": 3})
    keys = [f"model.hf={tmp_path}", "model.init=pretrained"]
    whole, cut = (inherit(load_config("tiny", keys + more)).config for more in ([], ["model.num_hidden_layers=2"]))
    assert cut.model.spec.layers == whole.model.spec.layers[:2]
    ResumeSource(cut).base.fill({})


def rank_verify(configs, capacity=None):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.ExitStack() as stack:
        if capacity:
            cut = "ithaca.engine.diagnostics.verify.cut_to_fit"
            stack.enter_context(mock.patch(cut, lambda config, layout, _: cut_to_fit(config, layout, capacity)))
        for config in configs:
            verify(config, Job())
    return output.getvalue()


# The limits are twice what a Qwen3 of this size has.
@pytest.mark.parametrize(
    ("fp8", "lora", "limit"),
    [
        ("emulated", 0, 0.28),
        pytest.param("off", 0, 0.034, marks=pytest.mark.slow),
        pytest.param("emulated", 16, 0.28, marks=pytest.mark.slow),
    ],
)
def test_verify_passes_in_16_and_8_bits_with_gradients_near_those_in_32(tmp_path, fp8, lora, limit):
    sections = {"train": {"dtype": "bf16"}, "kernels": {"fp8": fp8}, "lora": {"rank": lora}, "parallel": {"tp": 2}}
    models = {name: model | {"initializer_range": 0.02} for name, model in WIDE_MODELS.items()}
    [said, _] = run_ranks(2, rank_verify, [config_of(tmp_path, name, models[name], **sections) for name in models])
    errors = [float(error) for error in re.findall(r"The yardstick.*worst gradient by (\S+)", said)]
    assert said.count("OK: the loss") == len(errors) == len(models) and max(errors) < limit


@pytest.mark.slow
def test_verify_passes_in_32_bits(tmp_path):
    configs = [config_of(tmp_path, name, model, parallel={"sp": 2}) for name, model in MODELS.items()]
    assert run_ranks(2, rank_verify, configs)[0].count("OK: the loss") == len(configs)


@pytest.mark.slow
def test_verify_passes_on_fewer_experts(tmp_path):
    config = config_of(tmp_path, "run", DEEPSEEK | {"n_routed_experts": 32}, parallel={"ep": 2})
    said = run_ranks(2, rank_verify, [config], 1)[0]
    assert "model.n_routed_experts from 32 to 8" in said and "OK: the loss" in said


@pytest.mark.parametrize("preset", ["qwen3.5-9b-1m", "qwen3-next-80b-a3b", "deepseek-v3", "gpt-oss-120b"])
def test_the_cut_for_verify_fits_a_gpu_and_keeps_every_kind_of_layer(preset):
    config, capacity = load_config(preset, ["model.init=random"]), 75 * 2**30
    small, _ = cut_to_fit(config, Layout(), capacity)
    kinds = [[layer.mixer for layer in each.model.spec.kinds] for each in (small, config)]
    assert one_rank_bytes(small) <= capacity and kinds[0] == kinds[1]
    assert any(isinstance(mixer, GatedDelta) for mixer in kinds[0]) == preset.startswith("qwen")


@pytest.mark.parametrize(
    ("name", "known"), [("qwen3_5_text", "in_proj_qkv"), ("qwen3_next", "in_proj_qkvz"), ("deepseek_v3", "kv_b_proj")]
)
def test_a_target_that_is_no_linear_is_told_the_models_own(tmp_path, name, known):
    with pytest.raises(Refusal, match=f"lora.targets has 'conv1d', which is not one of .*{known},"):
        config_of(tmp_path, "run", MODELS[name], lora={"rank": 2, "targets": ["conv1d"]})
