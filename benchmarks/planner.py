"""The planner's peak memory beside real runs on a CPU and beside rehearsals; its figures beside published ones."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ithaca.engine.config.load import load_config
from ithaca.engine.config.presets import preset_names
from ithaca.engine.plan.estimate import Plan, plan_for
from ithaca.engine.plan.report import memory_text
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.search import search

MIB, GIB = 2**20, 2**30
# A window keeps long samples cheap, and does not change what is stored.
BASE = (
    "model.model_type=mistral model.sliding_window=64 model.hidden_size=128 model.intermediate_size=448 "
    "model.num_hidden_layers=4 model.vocab_size=1024 data.document_mask=false data.seq_len=16K train.steps=1 "
    "train.global_batch=1 train.dtype=fp32 train.device=cpu checkpoint.every=0"
)
WIDE = "model.hidden_size=768 model.intermediate_size=3072 model.vocab_size=16384 data.seq_len=32 train.steps=2"
LONG = "model.num_hidden_layers=2 data.seq_len=128K memory.tile_tokens=4K"
EXPERTS = "model.model_type=qwen3_moe model.num_experts=32 model.num_experts_per_tok=4 model.moe_intermediate_size=192"
SAME_PICKS = "model.initializer_range=0 optimizer.divergence_steps=0"  # All scores tie, so all tokens pick alike.
HYBRID = (
    "model.model_type=qwen3_5_text model.full_attention_interval=4 model.linear_num_key_heads=4 "
    "model.linear_num_value_heads=8 model.linear_key_head_dim=32 model.linear_value_head_dim=32"
)
LATENT = (
    "model.model_type=deepseek_v3 model.num_key_value_heads=8 model.first_k_dense_replace=4 model.q_lora_rank=48 "
    "model.kv_lora_rank=32 model.qk_nope_head_dim=32 model.qk_rope_head_dim=16 model.v_head_dim=32"
)
SINKS = "model.model_type=gpt_oss model.num_local_experts=8 model.intermediate_size=192 model.layer_types=" + (
    f"[{','.join(4 * ['sliding_attention'])}]"
)
RUNS = [
    (1, "memory.mode=fastest"),
    (1, f"memory.mode=lean {LONG}"),
    (2, "memory.mode=fastest parallel.tp=2 data.seq_len=32K"),
    (2, "memory.mode=fastest parallel.sp=2 data.seq_len=32K"),
    (2, f"memory.mode=lean parallel.sp=2 {LONG}"),
    (2, f"memory.mode=lean parallel.ring=2 {LONG}"),
    (2, f"memory.mode=lean parallel.ring=2 parallel.ring_mode=all_gather {LONG}"),
    (2, f"memory.mode=smallest parallel.sp=2 {LONG}"),
    (2, "memory.mode=fastest parallel.pp=2 train.global_batch=3"),
    (4, "memory.mode=fastest parallel.tp=2 parallel.sp=2 data.seq_len=32K"),
    (1, f"memory.mode=fastest {WIDE} train.dtype=bf16 data.seq_len=8"),
    (1, "memory.mode=fastest train.compile=true"),
    (2, f"memory.mode=fastest {WIDE} train.global_batch=4"),
    (2, f"memory.mode=lean {WIDE} train.global_batch=4"),
    (2, f"memory.mode=smallest {WIDE} parallel.tp=2 model.tie_word_embeddings=true checkpoint.every=1"),
    (2, f"memory.mode=lean {WIDE} parallel.pp=2 train.global_batch=2"),
    (4, f"memory.mode=lean {WIDE} parallel.replicas=2 train.global_batch=4"),
    (1, f"memory.mode=fastest {EXPERTS}"),
    (2, f"memory.mode=fastest {EXPERTS} parallel.ep=2 train.global_batch=2"),
    (2, f"memory.mode=fastest {EXPERTS} parallel.ep=2 train.global_batch=2 {SAME_PICKS}"),
    (4, f"memory.mode=lean {EXPERTS} parallel.sp=4 parallel.ep=4 {LONG}"),
    (4, f"memory.mode=lean {EXPERTS} parallel.sp=4 parallel.ep=4 {LONG} {SAME_PICKS}"),
    (4, f"memory.mode=lean {WIDE} {EXPERTS} parallel.ep=2 train.global_batch=8"),
    (1, f"memory.mode=fastest {HYBRID}"),
    (2, f"memory.mode=lean {HYBRID} parallel.sp=2 {LONG}"),
    (2, f"memory.mode=lean {HYBRID} parallel.ring=2 {LONG}"),
    (2, f"memory.mode=fastest {LATENT} parallel.tp=2 data.seq_len=32K"),
    (2, f"memory.mode=lean {LATENT} parallel.ring=2 {LONG}"),
    (2, f"memory.mode=fastest {SINKS} parallel.sp=2 parallel.ep=2 data.seq_len=32K {SAME_PICKS}"),
]
WORDS = {"wide": WIDE, "long": LONG, "experts": EXPERTS, "same picks": SAME_PICKS}
WORDS |= {"hybrid": HYBRID, "latent": LATENT, "sinks": SINKS}
REHEARSALS = [
    ("qwen2.5-72b-128k", "parallel.tp=8 parallel.sp=8 train.global_batch=1 memory.mode=lean"),
    *((name, "") for name in preset_names() if name.endswith(("-8k", "-128k", "-1m", "7b-lora", "7b-qlora"))),
]
SEARCHES = [("qwen3-4b", "256K", 4), ("qwen2.5-72b", "128K", 64), ("llama3.1-8b", "1M", 8)]


def planned(source: str, overrides: str, ranks: int | None = None, hardware: str = "h100") -> Plan:
    config = load_config(source, overrides.split())
    return plan_for(config, cluster_for(config, ranks or config.slurm.ranks, hardware))


def predicted_and_measured(ranks: int, overrides: str) -> tuple[int, int]:
    """`peak_memory_bytes` of the plan, and of the last step of `ithaca train`."""
    overrides = f"{BASE} {overrides}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ithaca.tools", "train", "tiny", *overrides.split(), f"run.dir={folder}"]
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
        subprocess.run([*command, "--nproc", str(ranks)], env=environment, stdout=subprocess.DEVNULL, check=True)
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return planned("tiny", overrides, ranks, "cpu").peak.bytes, last["peak_memory_bytes"]


def on_a_cpu() -> None:
    """Peak resident memory of the worst rank."""
    print("| Ranks | Settings | Estimated MiB | Measured MiB | Error |\n|---|---|---|---|---|")
    for ranks, overrides in RUNS:
        predicted, measured = predicted_and_measured(ranks, overrides)
        figures = f"{predicted / MIB:,.0f} | {measured / MIB:,.0f} | {predicted / measured - 1:+.1%}"
        for word, text in WORDS.items():
            overrides = overrides.replace(text, word)
        print(f"| {ranks} | {overrides} | {figures} |", flush=True)


def rehearsed() -> None:
    """The recipes' peaks in GiB, beside a trace with fake tensors."""
    from ithaca.engine.diagnostics.rehearsal import trace

    print("| Recipe | Traced | Estimate for the traced code | Estimate for the GPU |\n|---|---|---|---|")
    for name, overrides in REHEARSALS:
        found = trace(plan := planned(name, overrides))
        estimates = (found.estimated_tensor_bytes, plan.peak.bytes)
        figures = " | ".join(f"{size / GIB:.1f} ({size / found.tensor_bytes - 1:+.1%})" for size in estimates)
        print(f"| `{f'{name} {overrides}'.strip()}` | {found.tensor_bytes / GIB:.1f} | {figures} |", flush=True)


def searched() -> None:
    """The fastest layouts on H100s, for 8 sequences a step. All figures are estimates."""
    print("| Job | Layout | Peak GiB | Tokens/s |\n|---|---|---|---|")
    for name, length, ranks in SEARCHES:
        config = load_config(name, [f"data.seq_len={length}"])
        plan = search(config, cluster_for(config, ranks, "h100")).winner
        layout = f"{plan.layout}; {memory_text(plan)}"
        print(f"| `{name}`, {length}, {ranks} | {layout} | {plan.peak.bytes / GIB:.1f} | {plan.tokens_per_s:,.0f} |")


def beside_published() -> None:
    """Estimates for the work of published figures, on H100s."""
    for length in ("8K", "32K", "64K", "96K", "128K"):
        keys = "parallel.sp=4 train.global_batch=1 memory.mode=lean memory.keep_attention_layers=0"
        plan = planned("qwen3-4b", f"{keys} memory.offload_optimizer=true data.seq_len={length}", 4)
        print(f"Qwen3-4B, sp4, {length}: {plan.peak.bytes / 1e9:.1f} GB, {plan.tokens_per_s:,.0f} tokens/s")
    for ranks in (1, 8, 32):
        config = load_config("llama3.1-8b", ["train.global_batch=1"])
        longest = search(config, cluster_for(config, ranks, "h100")).longest
        print(f"Llama 8B, longest context on {ranks}: {longest and (longest.config.data.seq_len, str(longest.layout))}")
    llama2 = "model.vocab_size=32000 model.intermediate_size=11008 model.num_key_value_heads=32"
    for label, overrides, ranks in [
        ("Llama 8B, 8K, not compiled", "data.seq_len=8K train.global_batch=16 train.compile=false", 8),
        ("Llama 8B, 8K", "data.seq_len=8K train.global_batch=16", 8),
        ("Llama 8B, 8K, 128 a step", "data.seq_len=8K train.global_batch=128", 8),
        *((f"Llama 8B, {n}", f"data.seq_len={n} train.global_batch=1", 8) for n in ("32K", "64K", "128K")),
        ("Llama 2 7B, 128K", f"{llama2} data.seq_len=128K train.global_batch=32", 128),
    ]:
        config = load_config("llama3.1-8b", overrides.split())
        plan = search(config, cluster_for(config, ranks, "h100")).winner
        figures = (
            f"{plan.tokens_per_s / ranks:,.0f} tokens/s and {plan.mfu * 989:.0f} TFLOP/s a GPU, MFU {plan.mfu:.0%}"
        )
        print(f"{label}, {ranks} GPUs: {figures} ({plan.layout}; {memory_text(plan)})")


def run_parts(description: str | None, **parts: Callable[[], None]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        print(f"\n{parts[part].__doc__}\n")
        parts[part]()


if __name__ == "__main__":
    run_parts(__doc__, cpu=on_a_cpu, rehearsal=rehearsed, search=searched, published=beside_published)
