"""`ithaca plan` estimates a job's memory and speed, and searches for layouts."""

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from ..engine.cluster import offline, preflight
from ..engine.config.environment import Environment
from ..engine.config.load import load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.schema import Config
from ..engine.config.stages import naming
from ..engine.job.report import say, show
from ..engine.plan import report
from ..engine.plan.booking_report import totals_data, totals_text
from ..engine.plan.estimate import Cluster, Plan, changed, plan_for
from ..engine.plan.resolve import cluster_for
from ..engine.plan.sampling import sample_documents
from ..engine.plan.search import Findings
from ..engine.plan.search import search as search_layouts
from ..engine.plan.warnings import setting_warnings
from ..engine.training.recipe_folder import stage_under_way
from ..engine.weights.mathematics import check_same_shapes
from ..parallel_state.errors import Refusal

Section = tuple[dict[str, Any], list[str]]  # It holds a part of the answer, as JSON and as lines.


@dataclass(frozen=True)
class _Options:
    ranks: int | None
    hardware: str | None
    search: bool
    as_json: bool
    rehearse: bool
    strict: bool
    stated: dict[str, float]  # These keys of the hardware file were given on the command line.


def plan(
    config: str,
    overrides: list[str],
    ranks: int | None,
    hardware: str | None = None,
    search: bool = False,
    as_json: bool = False,
    rehearse: bool = False,
    strict: bool = False,
    **hardware_keys: float | None,
) -> None:
    loaded = load_config_or_recipe(config, overrides)
    stated = {key: value for key, value in hardware_keys.items() if value is not None}
    options = _Options(ranks, hardware, search, as_json, rehearse, strict, stated)
    planner = _Planner(options)
    data = _plan_stages(loaded, planner, options) if isinstance(loaded, Recipe) else planner.plan(loaded)
    if as_json:
        show(json.dumps(data))
    # A plan that `submit --force` would take is shown before it is refused, since its figures say what to change.
    for stage in data.get("stages", [data]):
        if stage["refusal"] and (stage["fits"] or strict):
            raise Refusal(f"stage {stage['name']}: {stage['refusal']}" if "name" in stage else stage["refusal"])


def _plan_stages(recipe: Recipe, planner: "_Planner", options: _Options) -> dict[str, Any]:
    for (earlier, before), (name, config) in pairwise(recipe.stages.items()):
        with naming(name):
            check_same_shapes(config.model, before.model, f"the stage {earlier}", "Set it back.", may_grow=True)
    first = stage_under_way(recipe) if options.strict else recipe.chosen[0]
    if options.strict:
        from ..engine.cluster.stages import check_finished_stages

        check_finished_stages(recipe, first, say)
    else:
        for note in recipe.notes:
            say(note)
    stages = []
    for name in recipe.chosen:
        if not options.as_json:
            show("\n" * bool(stages) + recipe.title(name))
        with naming(name):
            stages.append({"name": name} | planner.plan(recipe.stages[name], name not in recipe.chosen_from(first)))
    totals, too_large = totals_data(stages), [each["name"] for each in stages if not each["fits"]]
    if not options.as_json and len(stages) > 1:
        verdict = f"These do not fit: {', '.join(too_large)}." if too_large else "Each fits."
        show(f"\nThe {len(stages)} stages take an estimated {totals_text(totals)}. {verdict}")
    return {"fits": not too_large} | totals | {"stages": stages}


class _Planner:
    """It plans one config, or a recipe's stages in their order."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._earlier: Any = None  # With --strict, it is the checkpoint that the stage before will end with.

    def plan(self, loaded: Config, is_finished: bool = False) -> dict[str, Any]:
        """Shows the plan as text, unless JSON is asked for, and returns it as data."""
        options, cluster = self._options, self._checked_cluster(loaded)
        documents, allows = sample_documents(loaded), partial(preflight.saves_in_time, loaded.slurm)
        findings = search_layouts(loaded, cluster, documents, allows) if options.search else None
        chosen = findings.winner if findings else plan_for(loaded, cluster, documents)
        parts: list[Section] = [(report.as_data(chosen), [report.as_text(chosen)])]
        as_asked = changed(chosen.config, memory=loaded.memory.model_dump())
        parts.append(({}, setting_warnings(as_asked, chosen.layout, chosen.memory)))
        if not (findings or chosen.fits):
            parts.append(({}, ["Add --search to find what would."]))
        if options.strict and not is_finished:
            self._open_inputs(chosen, loaded)
        parts.append(_verdict(chosen, options.strict))
        if findings:
            parts += [_ranking(findings, loaded, options.strict), _limits(findings, loaded)]
        if not options.as_json:  # The plan is shown before a rehearsal, which is slow and may run out of memory.
            show("\n".join(line for _, lines in parts for line in lines))
        if options.rehearse:
            data, lines = _rehearsal(chosen)
            parts.append((data, lines))
            if not options.as_json:
                show("\n".join(lines))
        return {key: value for data, _ in parts for key, value in data.items()}

    def _checked_cluster(self, config: Config) -> Cluster:
        """The options stand in for the keys that they replace, which are then not checked."""
        options, slurm = self._options, config.slurm
        ranks = slurm.ranks if options.ranks is None else options.ranks
        if ranks == slurm.ranks and not options.search:
            preflight.check_layout(config)
        if not (options.hardware or options.rehearse):  # A rehearsal takes train.device for this machine's.
            preflight.uses_gpus(config.train.device, slurm.hardware)
        machine = options.hardware or (preflight.ASSUMED_GPU if slurm.hardware == "auto" else slurm.hardware)
        cluster = cluster_for(config, ranks, machine)
        offline.check_job(config, ranks)
        return replace(cluster, hardware=cluster.hardware.with_options(options.stated))

    def _open_inputs(self, plan: Plan, loaded: Config) -> None:
        from .submit import check_model  # It needs torch.

        cluster = plan.cluster
        per_node = math.gcd(cluster.ranks, cluster.ranks_per_node)
        config = changed(loaded, slurm={"nodes": cluster.ranks // per_node, "ranks_per_node": per_node})
        Environment.of(config.slurm, config.run.dir)  # It refuses a missing file.
        checked = check_model(config, "train", dry_run=True, after=None, choose=lambda _: {}, earlier=self._earlier)
        self._earlier = checked.planned


def _verdict(plan: Plan, strict: bool) -> Section:
    data = offline.verdict(plan, opened_inputs=strict)
    lines = [f"`ithaca submit` would refuse it: {data['refusal']}"] * (not (plan.fits or strict))
    checker = "`ithaca submit` asks Slurm" if strict else "On a login node, `ithaca submit --dry-run` checks those too"
    return data, [*lines, f"Not checked: {'; '.join(data['not_checked'])}. {checker}."]


def _ranking(findings: Findings, config: Config, strict: bool) -> Section:
    entries = [
        report.as_data(plan) | offline.verdict(plan, strict) | {"overrides": report.overrides(plan, config)}
        for plan in findings.ranked
    ]
    data = {"overrides": report.overrides(findings.winner, config), "ranked": entries}
    if not findings.ranked:
        fault = "that fits could save in time" if findings.winner.fits else "fits"
        return data, ["", f"No layout {fault}; the one above comes nearest."]
    lines = ["", f"{'tokens/s':>12} {'MFU':>4} {'peak':>10}  layout and memory options (estimates)"]
    for plan in findings.ranked:
        interleave, rows = plan.config.parallel.pp_interleave, plan.config.train.micro_batch
        layout = f"{plan.layout}" + ", interleaved" * (interleave > 1) + f", micro-batch {rows}" * (rows > 1)
        figures = f"{plan.tokens_per_s:>12,.0f} {plan.mfu:>4.0%} {report.size_text(plan.peak.bytes):>10}"
        lines.append(f"{figures}  {layout}; {report.memory_text(plan)}")
    return data, [*lines, "", "The fastest:", _pasteable(data["overrides"])]


def _limits(findings: Findings, config: Config) -> Section:
    data: dict[str, Any] = {"longest_context": None, "ranks_that_fit": None}
    lines = ["No context fits on these ranks and could save in time."]
    if longest := findings.longest:
        length = longest.config.data.seq_len
        # The batch is named, since one that the config gives in tokens would change with the length.
        keys = [f"data.seq_len={length}", f"train.global_batch={config.train.global_batch}"]
        keys += report.overrides(longest, config)
        data |= {"longest_context": length, "longest_context_overrides": keys}
        lines = [f"The longest context that fits and could save in time is about {length:,} tokens:", _pasteable(keys)]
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
