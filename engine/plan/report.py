"""A plan as text and as JSON."""

from dataclasses import asdict
from typing import Any

from ...models.mixers.softmax import attentions
from ..config.schema import Config
from .booking import DAY_S, Booking
from .booking_report import booking_data, booking_rows, cost_text, saving_text
from .estimate import Plan
from .flops import checkpoint_bytes, size_in_words, trained_count
from .kernels import LINEAR_NAMES, NAMES, cudnn_shortest, possible_linear_kernels
from .pipeline import layers_by_rank
from .spreading import placement_costs


def size_text(size: float) -> str:
    power = min(4, max(1, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def overrides(plan: Plan, config: Config) -> list[str]:
    """Returns what turns `config` into the plan's."""
    found = []
    for section in ("parallel", "train", "memory"):
        old, new = getattr(config, section).model_dump(), getattr(plan.config, section).model_dump()
        keys = [key for key in new if new[key] != old[key] and key not in ("dtype", "compile")]
        found += [f"{section}.{key}={'null' if new[key] is None else str(new[key]).lower()}" for key in keys]
    return found


def memory_text(plan: Plan) -> str:
    keys = plan.config.memory.model_dump(exclude_none=True)
    return ", ".join([keys.pop("mode"), *(f"{key}={str(value).lower()}" for key, value in keys.items())])


def exchange_text(plan: Plan) -> str:
    """Returns what `parallel.by_document` and `sp_overlap` come to, as the end of a line about the layout."""
    work = plan.work
    groups = max(work.overlapped(block).groups for block in work.model.places)
    overlaps = groups > 1 and (
        plan.memory.recompute_layers < len(work.spec.layers) or plan.memory.head_groups == groups
    )
    by_document = plan.layout.size("ring", "sp") > 1 and placement_costs(plan.config) is not None
    return ", by document" * by_document + f", {groups} groups of heads overlapped" * overlaps


def as_data(plan: Plan) -> dict[str, Any]:
    config, cluster, documents, crossing = plan.config, plan.cluster, plan.work.documents, plan.network_traffic
    return {
        "estimated": True,
        "hardware": cluster.hardware.name,
        "ranks": cluster.ranks,
        "parallel": config.parallel.model_dump(),
        "dp": plan.layout.dp,
        "micro_batch": config.train.micro_batch,
        "dtype": config.train.dtype,
        "compile": config.train.compile,
        "memory": {"mode": config.memory.mode} | asdict(plan.memory),
        "fits": plan.fits,
        "peak_memory_bytes": plan.peak.bytes,
        "usable_memory_bytes": plan.usable_bytes,
        "peak_phase": plan.peak.phase,
        "memory_bytes": plan.peak.parts,
        "host_memory_bytes": plan.peak.host_parts,
        "node_host_memory_bytes": plan.node_host_bytes,
        "usable_host_memory_bytes": cluster.hardware.usable_host_bytes,
        "checkpoint_bytes": checkpoint_bytes(config),
        "traffic": {
            axis: {"bytes": round(size), "link": plan.links[axis].name, "network_bytes": round(crossing[axis])}
            for axis, size in plan.traffic.items()
            if size
        },
        "network_bytes": round(sum(crossing.values())),
        "kernels": plan.kernels._asdict(),
        "documents": {
            "assumed": documents.origin,
            "in_a_sample": len(documents.lengths) / len(documents.samples),
            "target_share": documents.target_share,
        },
        "step_s": plan.step_s,
        "tokens_per_s": plan.tokens_per_s,
        "mfu": plan.mfu,
        "days": plan.run_s / DAY_S,
    } | booking_data(Booking(plan), cluster.hardware)


def as_text(plan: Plan) -> str:
    config, cluster, data, shape = plan.config, plan.cluster, as_data(plan), plan.work.shape
    stage = f", on pipeline rank {plan.peak.pp_rank}" * (plan.layout.pp > 1)
    sent = [f"{axis} {size_text(way['bytes'])} ({way['link']})" for axis, way in data["traffic"].items()]
    times = [f"{part} {time / plan.step_s:.0%}" for part, time in plan.seconds.items() if time >= 0.005 * plan.step_s]
    crossing = {axis: way["network_bytes"] for axis, way in data["traffic"].items()}
    booking, lora, packed = Booking(plan), config.lora, ", its linears in NF4" * plan.work.packs
    at_most = ", the ramp's largest" * bool(config.train.batch_schedule)
    rows = {
        "model": f"{config.model.model_type}, {size_in_words(config.model.spec)}, {config.train.dtype}, "
        + ("compiled" if config.train.compile else "not compiled"),
        "adapters": f"rank {lora.rank}, {trained_count(config):,} parameters; the rest is frozen{packed}"
        * bool(lora.rank),
        "layout": f"{plan.layout} on {cluster.ranks:,} × {cluster.hardware.name}, {cluster.ranks_per_node} in a node"
        + exchange_text(plan),
        "stages": layers_by_rank(config) * (plan.layout.pp > 1),
        "batch": f"{config.train.global_batch:,} × {config.data.seq_len:,} tokens a step{at_most}; a rank runs "
        f"{shape.micro_batches} × {shape.tokens // plan.layout.size('ring', 'sp', 'tp'):,} tokens",
        "documents": plan.work.documents.origin,
        "kernels": _kernels_text(plan),
        "memory": memory_text(plan),
        "peak": f"{size_text(plan.peak.bytes)} of {size_text(plan.usable_bytes)} usable, in {plan.peak.phase}{stage}",
        "by part": _sizes(plan.peak.parts),
        "host": f"a node needs {size_text(plan.node_host_bytes)} of {size_text(data['usable_host_memory_bytes'])}",
        "a rank's": _sizes(plan.peak.host_parts),
        "checkpoint": f"{size_text(data['checkpoint_bytes'])}: {saving_text(booking)}",
        "traffic": f"a rank sends in a step: {', '.join(sent)}" if sent else "none",
        "network": f"{size_text(data['network_bytes'])} of that leaves its node: {_sizes(crossing)}"
        * bool(data["network_bytes"]),
        "speed": f"{plan.tokens_per_s:,.0f} tokens/s ({plan.tokens_per_s / cluster.ranks:,.0f} a rank), "
        f"MFU {plan.mfu:.0%}, {cost_text(data['days'], data['gpu_hours'])} for {config.train.steps:,} steps",
        "a step": f"{plan.step_s:,.2f} s: {', '.join(times)}",
    } | booking_rows(booking, cluster.hardware)
    lines = [f"{label:>10}  {text}" for label, text in rows.items() if text]
    return "\n".join(["Every figure is an estimate.", *lines, verdict(plan)])


def verdict(plan: Plan) -> str:
    if plan.fits:
        return "It fits."
    if plan.peak.bytes > plan.usable_bytes:
        return f"It does not fit: a rank needs {size_text(plan.peak.bytes)} and may use {size_text(plan.usable_bytes)}."
    usable = size_text(plan.cluster.hardware.usable_host_bytes)
    return f"It does not fit: a node needs {size_text(plan.node_host_bytes)} of host memory and may use {usable}."


def _kernels_text(plan: Plan) -> str:
    (attention, fp8, linear, narrow_values), work = plan.kernels, plan.work
    mixers = attentions(work.spec)
    text = f"attention by {NAMES[attention]}" if attention in NAMES else "attention at the hardware file's rate"
    if attention == "cudnn" and (blocks := [block for block in work.model.places if block.layer.mixer in mixers]):
        heads = min(block.heads(work.head_groups).attended.query for block in blocks)
        text += f", and by {NAMES['torch']} for windows and for documents under {cudnn_shortest(heads):,} tokens"
    if not narrow_values and any(each.head_dim < each.qk_dim for each in mixers):
        text += ", with the values padded to the keys' width"
    if linear:
        text = f"{text}; " * bool(mixers) + f"linear attention by {LINEAR_NAMES[linear]}"
        if linear != possible_linear_kernels(plan.config, work.device)[0]:
            text += " (slow: kernels.linear_attention=fla plans with flash-linear-attention)"
    if fp8:
        return f"{text}; FP8 by {NAMES[fp8]}"
    unfit = f"; {plan.cluster.hardware.name} has no FP8, so a run there would refuse kernels.fp8"
    return text + {"off": "", "emulated": "; FP8 emulated"}.get(plan.config.kernels.fp8, unfit)


def _sizes(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size_text(size)}" for name, size in parts.items() if size)
