"""Whole runs of small jobs on fake H100s: steps, validation and saves on every rank."""

import json
import os
from pathlib import Path

import pytest
import torch

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.generation import generator
from ithaca.engine.generation.generator import Generator
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.sharded_model import ShardedModel
from ithaca.models.plugins import VARIABLE

from .checks import violations
from .cubins import unfit_kernels
from .deadlocks import find_deadlock
from .fake_h100 import DEVICE
from .jobs import run_job, trace_rank

ROOT = Path(__file__).parents[2]
MAIN_JOB = ROOT / "benchmarks/acceptance/main_job.yaml"
SHORT = "train.device=cuda parallel.sp=1 train.steps=3 train.global_batch=4 eval.every=2 eval.samples=4"
QWEN3 = "model.model_type=qwen3 model.tie_word_embeddings=true"
WINDOWS = "model.sliding_window=300 model.layer_types=[full_attention,sliding_attention]"
GEMMA = "model.model_type=gemma3_text model.sliding_window=300 model.sliding_window_pattern=2"
DEEP = "model.num_hidden_layers=4"
MIXTRAL = "model.model_type=mixtral model.num_local_experts=4"
GLM = "model.model_type=glm4_moe model.n_routed_experts=6 model.num_experts_per_tok=2 model.moe_intermediate_size=128"
HYBRID = "model.model_type=qwen3_5_text model.full_attention_interval=2 model.linear_num_key_heads=4"
HYBRID += " model.linear_num_value_heads=8"
NEXT = f"{HYBRID} model.model_type=qwen3_next model.num_experts=4 model.num_experts_per_tok=2"
DEEPSEEK = "model.model_type=deepseek_v3 model.head_dim=null model.num_key_value_heads=null model.q_lora_rank=96"
DEEPSEEK += " model.kv_lora_rank=64 model.first_k_dense_replace=2"
GPT_OSS = "model.model_type=gpt_oss model.head_dim=64 model.num_local_experts=4 model.num_experts_per_tok=2"
JOBS = {
    "one rank": (1, ""),
    "dp": (2, "memory.reshard=true kernels.attention=flash2 run.share_gpus=true"),
    "replicas and dp, lean": (4, "parallel.replicas=2 memory.mode=lean train.global_batch=8"),
    "sp, overlapped": (2, "parallel.sp=2 parallel.sp_overlap=2"),
    "sp, smallest": (2, "parallel.sp=2 memory.mode=smallest memory.tile_tokens=256"),
    "ring, windows": (4, f"parallel.ring=4 data.seq_len=4K {WINDOWS}"),
    "gathered ring and sp, offloaded": (
        4,
        "parallel.ring=2 parallel.ring_mode=all_gather parallel.sp=2 data.seq_len=4K memory.mode=lean "
        "memory.head_groups=2 memory.offload_activations=true",
    ),
    "tp, in slices": (2, "parallel.tp=2 data.seq_len=4K model.hidden_size=2048"),
    "pp and dp": (4, "parallel.pp=2 train.global_batch=8"),
    "pp, replicas and ring, smallest": (8, "parallel.pp=2 parallel.replicas=2 parallel.ring=2 memory.mode=smallest"),
    "pp of four, lean": (4, f"parallel.pp=4 {DEEP} memory.mode=lean train.global_batch=6"),
    "interleaved pp": (2, f"parallel.pp=2 parallel.pp_interleave=2 {DEEP}"),
    "pp, sp and tp, tied": (8, f"parallel.pp=2 parallel.sp=2 parallel.tp=2 {QWEN3}"),
    "Gemma 3, lean": (2, f"{GEMMA} model.final_logit_softcapping=30 memory.recompute_layers=1 parallel.sp=2"),
    "OLMo 2, tp in head groups": (
        2,
        "model.model_type=olmo2 parallel.tp=2 memory.recompute_layers=1 memory.head_groups=2",
    ),
    "FP8": (2, "kernels.fp8=auto memory.recompute_layers=1"),
    "adapters, uneven tp": (3, "parallel.tp=3 lora.rank=8"),
    "4-bit adapters, pp and dp": (4, "lora.rank=8 lora.quantize=nf4 memory.mode=lean parallel.pp=2"),
    "FP8 by Transformer Engine": (2, "kernels.fp8=transformer_engine kernels.attention=flash3 parallel.tp=2"),
    "cuDNN": (2, "kernels.attention=cudnn parallel.ring=2 data.seq_len=64K data.document_mask=false"),
    "torch's flash, deterministic": (2, "kernels.attention=torch train.deterministic=true"),
    "experts, overlapped": (4, f"{MIXTRAL} parallel.ep=2 data.seq_len=4K memory.recompute_layers=1 moe.aux_scope=step"),
    "experts in FP8, pp and tp": (
        4,
        f"{GLM} model.first_k_dense_replace=0 parallel.pp=2 parallel.tp=2 parallel.ep=2 kernels.fp8=auto "
        "memory.mode=lean memory.tile_tokens=256 memory.offload_activations=true",
    ),
    "a hybrid, sp and ring": (4, f"{HYBRID} parallel.sp=2 parallel.ring=2 data.seq_len=4K"),
    "a hybrid with experts in FP8, tp in head groups": (
        2,
        f"{NEXT} parallel.tp=2 parallel.ep=2 kernels.fp8=auto memory.mode=lean memory.head_groups=2",
    ),
    "a hybrid on plain kernels": (2, f"{HYBRID} parallel.ring=2 train.deterministic=true train.compile=false"),
    "DeepSeek in FP8, tp and ring": (
        4,
        f"{DEEPSEEK} parallel.tp=2 parallel.ring=2 kernels.fp8=auto memory.recompute_layers=1 memory.head_groups=2",
    ),
    "gpt-oss, sp, ring and ep": (
        4,
        f"{GPT_OSS} parallel.sp=2 parallel.ring=2 parallel.ep=2 data.seq_len=4K memory.recompute_layers=1",
    ),
    "Muon with QK-clip, replicas and tp": (8, "optimizer.name=muon parallel.replicas=2 parallel.tp=2"),
    "Muon on experts, offloaded": (4, f"optimizer.name=muon {MIXTRAL} parallel.ep=2 memory.offload_optimizer=true"),
    "fp32, not compiled": (2, "train.dtype=fp32 train.compile=false parallel.sp=2"),
}


def job_config(folder, overrides):
    return load_config(str(MAIN_JOB), [f"run.dir={folder}", *overrides.split()])


def run(config, ranks):
    trace_rank(config, ranks, 0, micro_batches=[1])  # compiles once, for all of the forks
    return run_job(config, ranks)


def phases(trace):
    return [phase for phase in dict.fromkeys(launch.phase for launch in trace.launches) if phase[-1].isdigit()]


@pytest.mark.parametrize("job", JOBS)
def test_a_job_trains_validates_and_saves(on_h100, tmp_path, job):
    ranks, overrides = JOBS[job]
    config = job_config(tmp_path, f"{SHORT} {overrides}")
    traces = on_h100(run, config, ranks)
    assert violations(traces) == {}
    for trace in traces:
        assert phases(trace) == ["step 1", "step 2", "validation 2", "step 3", "validation 3", "save 3"]
        assert ("step 1" in trace.graphs.values()) == config.train.compile
    assert open_checkpoint(tmp_path).step == 3
    assert on_h100(unfit_kernels, set().union(*(trace.kernels for trace in traces))) == []


def test_only_the_steps_that_choose_a_basis_or_measure_the_layers_wait_more_than_once(on_h100, tmp_path):
    keys = "optimizer.name=galore log.layers_every=3 parallel.sp=2 memory.recompute_layers=1 eval.every=0"
    traces = on_h100(run, job_config(tmp_path, f"{SHORT} {keys}"), 2)
    found = violations(traces)
    assert found.keys() == {"host_syncs"} and not any("step 2" in line for line in found["host_syncs"])


def run_with_plugins(folder):
    os.environ[VARIABLE] = json.dumps(
        [str(ROOT / "examples/plugin/ithaca_conv.py"), str(ROOT / "tests/plugins/extras.py")]
    )
    keys = (
        "model.model_type=conv_hybrid model.sublayers=[{type:\tsparse_mlp,width:\t256}] loss.focal=true loss.drift=true"
    )
    keys += f" optimizer.name=whitened memory.recompute_layers=1 parallel.ring=2 parallel.ring_mode=all_gather {SHORT}"
    return run(load_config(str(MAIN_JOB), [f"run.dir={folder}", *keys.split(" ")]), 2)


def test_a_job_with_every_kind_of_plugin(on_h100, tmp_path):
    traces = on_h100(run_with_plugins, tmp_path)
    assert violations(traces) == {} and phases(traces[1])[-1] == "save 3"


def test_verify_runs_its_references_in_fp8_too(on_h100, tmp_path):
    traces = on_h100(run_job, job_config(tmp_path, f"{SHORT} kernels.fp8=torchao"), 2, verify)
    assert not any(trace.races for trace in traces) and find_deadlock(traces) is None
    in_references = [
        launch for launch in traces[0].launches if "engine/diagnostics/gradients:on_one_rank" in launch.stack
    ]
    assert {launch.work.unit for launch in in_references if launch.work.kind == "matmul"} == {"fp32", "bf16", "fp8"}


def generate(config, job):
    """Fake logits are zeros, so only the work is real."""
    model = ShardedModel(config, start_runtime(config, job))
    DEVICE.phase = "generating"
    prompts = [[1] * 3000, [2] * 700, [3]]
    assert Generator(model, job).complete(prompts, 3, lambda number, tokens: False) == [[0] * 3] * 3


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (4, f"{WINDOWS} parallel.tp=2 parallel.sp=2 kernels.fp8=torchao memory.mode=smallest"),
        (4, f"{HYBRID} parallel.ring=2 parallel.pp=2"),
        (2, f"{DEEPSEEK} lora.rank=8 parallel.sp=2"),
        (4, f"{GPT_OSS} parallel.ep=4 parallel.ring=2"),
    ],
    ids=["windows in FP8", "a hybrid", "latent attention", "sinks and experts"],
)
def test_generation_neither_races_nor_deadlocks_nor_compiles(on_h100, tmp_path, ranks, overrides):
    traces = on_h100(run_job, job_config(tmp_path, f"{SHORT} {overrides}"), ranks, generate)
    assert violations(traces) == {}
    assert all(any(launch.phase == "generating" for launch in trace.launches) for trace in traces)


def generate_with_room_for_one_layer(config, job):
    model, batches = ShardedModel(config, start_runtime(config, job)), []
    model.stages[0].register_forward_pre_hook(lambda _, arguments: batches.append(arguments[1]))
    one_layer = 1000 * 2 * config.model.kv_heads * config.model.head_size * torch.bfloat16.itemsize
    generator.DEVICE_SHARE = 1.5 * one_layer / torch.cuda.get_device_properties(job.device).total_memory
    Generator(model, job).complete([[1] * 1001], 3, lambda number, tokens: False)
    held = batches[-1].continued[0].keys_and_values.values()
    assert [(len(each), each.tensors[0].device.type) for each in held] == [(1003, "cuda"), (1003, "cpu")]


def test_generation_offloads_the_cache_that_a_gpu_has_no_room_for(on_h100, tmp_path):
    assert violations(on_h100(run_job, job_config(tmp_path, SHORT), 1, generate_with_room_for_one_layer)) == {}


def test_the_main_job_saves_and_resumes(on_h100, tmp_path):
    first = on_h100(run, job_config(tmp_path, "run.stop_at_step=11"), 2)
    second = on_h100(run_job, job_config(tmp_path, "run.stop_at_step=20"), 2)
    assert (violations(first), violations(second)) == ({}, {})
    assert phases(first[1])[-4:] == ["step 10", "save 10", "step 11", "save 11"]
    assert phases(second[1]) == [*(f"step {step}" for step in range(12, 21)), "validation 20", "save 20"]
    assert {launch.operator for launch in second[1].launches} > {"flash4", "all_to_all", "aten::_fused_adamw_"}
    assert open_checkpoint(tmp_path).step == 20
