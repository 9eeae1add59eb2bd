"""`ithaca plan` estimates a job's memory and speed, and searches for layouts."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any

from ..engine.config.load import load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.schema import Config
from ..engine.config.stages import naming
from ..engine.job.report import say, show
from ..engine.plan import report
from ..engine.plan.estimate import Plan, changed, plan_for
from ..engine.plan.resolve import cluster_for
from ..engine.plan.sampling import sample_documents
from ..engine.plan.search import Findings
from ..engine.plan.search import search as search_layouts
from ..engine.plan.warnings import setting_warnings

Section = tuple[dict[str, Any], list[str]]  # It holds a part of the answer, as JSON and as lines.


def plan(
    config: str,
    overrides: list[str],
    ranks: int | None,
    hardware: str | None = None,
    search: bool = False,
    as_json: bool = False,
    rehearse: bool = False,
) -> None:
    loaded = load_config_or_recipe(config, overrides)
    plan_one = partial(_plan, ranks=ranks, hardware=hardware, search=search, as_json=as_json, rehearse=rehearse)
    data = _plan_stages(loaded, plan_one, as_json) if isinstance(loaded, Recipe) else plan_one(loaded)
    if as_json:
        show(json.dumps(data))


def _plan_stages(recipe: Recipe, plan_one: Callable[[Config], dict[str, Any]], as_json: bool) -> dict[str, Any]:
    from ..engine.weights.mathematics import check_same_shapes  # It needs torch, as nothing else of a plan does.

    for (earlier, before), (name, config) in pairwise(recipe.stages.items()):
        with naming(name):
            check_same_shapes(config.model, before.model, f"the stage {earlier}", "Set it back.", may_grow=True)
    for note in recipe.notes:
        say(note)
    stages = []
    for name in recipe.chosen:
        if not as_json:
            show("\n" * bool(stages) + recipe.title(name))
        with naming(name):
            stages.append({"name": name} | plan_one(recipe.stages[name]))
    days, too_large = sum(each["days"] for each in stages), [each["name"] for each in stages if not each["fits"]]
    if not as_json and len(stages) > 1:
        verdict = f"These do not fit: {', '.join(too_large)}." if too_large else "Each fits."
        show(f"\nThe {len(stages)} stages take an estimated {days:,.2f} days. {verdict}")
    return {"fits": not too_large, "days": days, "stages": stages}


def _plan(
    loaded: Config, ranks: int | None, hardware: str | None, search: bool, as_json: bool, rehearse: bool
) -> dict[str, Any]:
    """Shows the plan as text, unless `as_json`, and returns it as data."""
    machine = hardware or ("h100" if loaded.slurm.hardware == "auto" else loaded.slurm.hardware)
    cluster = cluster_for(loaded, loaded.slurm.ranks if ranks is None else ranks, machine)
    documents = sample_documents(loaded)
    findings = search_layouts(loaded, cluster, documents) if search else None
    chosen = findings.winner if findings else plan_for(loaded, cluster, documents)
    parts: list[Section] = [(report.as_data(chosen), [report.as_text(chosen)])]
    as_asked = changed(chosen.config, memory=loaded.memory.model_dump())
    parts.append(({}, setting_warnings(as_asked, chosen.layout, chosen.memory)))
    if findings:
        parts += [_ranking(findings, loaded), _limits(findings, loaded)]
    elif not chosen.fits:
        parts.append(({}, ["Add --search to find what would."]))
    if not as_json:  # The plan is shown before a rehearsal, which takes a while and may run out of memory.
        show("\n".join(line for _, lines in parts for line in lines))
    if rehearse:
        parts.append(_rehearsal(chosen))
    if rehearse and not as_json:
        show("\n".join(parts[-1][1]))
    return {key: value for data, _ in parts for key, value in data.items()}


def _ranking(findings: Findings, config: Config) -> Section:
    entries = [report.as_data(plan) | {"overrides": report.overrides(plan, config)} for plan in findings.ranked]
    data = {"overrides": report.overrides(findings.winner, config), "ranked": entries}
    if not findings.ranked:
        return data, ["", "No layout fits; the one above comes nearest."]
    lines = ["", f"{'tokens/s':>12} {'MFU':>4} {'peak':>10}  layout and memory options (estimates)"]
    for plan in findings.ranked:
        interleave, rows = plan.config.parallel.pp_interleave, plan.config.train.micro_batch
        layout = f"{plan.layout}" + ", interleaved" * (interleave > 1) + f", micro-batch {rows}" * (rows > 1)
        figures = f"{plan.tokens_per_s:>12,.0f} {plan.mfu:>4.0%} {report.size_text(plan.peak.bytes):>10}"
        lines.append(f"{figures}  {layout}; {report.memory_text(plan)}")
    return data, [*lines, "", "The fastest:", _pasteable(data["overrides"])]


def _limits(findings: Findings, config: Config) -> Section:
    data: dict[str, Any] = {"longest_context": None, "ranks_that_fit": None}
    lines = ["No context fits on these ranks."]
    if longest := findings.longest:
        length = longest.config.data.seq_len
        # The batch is named, since one that the config gives in tokens would change with the length.
        keys = [f"data.seq_len={length}", f"train.global_batch={config.train.global_batch}"]
        keys += report.overrides(longest, config)
        data |= {"longest_context": length, "longest_context_overrides": keys}
        lines = [f"The longest context that fits is about {length:,} tokens:", _pasteable(keys)]
    if larger := findings.with_more_ranks:
        keys = report.overrides(larger, config)
        data |= {"ranks_that_fit": larger.cluster.ranks, "ranks_that_fit_overrides": keys}
        lines += [f"As it is, the job would fit on {larger.cluster.ranks:,} ranks:", _pasteable(keys)]
    elif not findings.ranked:
        lines.append("Nor would many more ranks do. Leave `memory` to auto, or try larger hardware or a smaller model.")
    return data, lines


def _rehearsal(plan: Plan) -> Section:
    from ..engine.diagnostics.rehearsal import Trace, rehearse

    found, size = rehearse(plan), report.size_text
    if isinstance(found, Trace):
        lines = [
            f"Rehearsed rank {found.rank} with fake tensors: {size(found.tensor_bytes)} at the peak, and "
            f"{size(found.offloaded_bytes)} offloaded. The estimate for the traced code is "
            f"{size(found.estimated_tensor_bytes)}.",
            "The trace runs the CPU's code. It cannot see compiled fusion, kernels' workspaces or NCCL's buffers.",
        ]
    else:
        lines = [
            f"Rehearsed rank {found.rank} on {found.device}: {size(found.peak_memory_bytes)} at the peak, and "
            f"{found.compute_s:,.2f} s of computing a step. Traffic and NCCL's buffers come on top."
        ]
    return {"rehearsal": {"kind": type(found).__name__.lower()} | asdict(found)}, ["", *lines]


def _pasteable(overrides: list[str]) -> str:
    return f"  {' '.join(overrides) or '(the config as it is)'}"
