"""Answers the page's requests for plans. What is shown, downloaded and launched all comes from one `Proposal`."""

import hashlib
import shlex
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from ...engine.cluster import offline, preflight
from ...engine.config.dump import dump_config
from ...engine.config.load import load_config
from ...engine.config.presets import preset_names
from ...engine.config.schema import Config, ParallelConfig
from ...engine.plan import report
from ...engine.plan.booking_report import totals_data
from ...engine.plan.estimate import Cluster, Plan, changed, plan_for
from ...engine.plan.fit import fewest_heads
from ...engine.plan.flops import parameter_count, size_in_words
from ...engine.plan.hardware import GIB, built_in_names, load_hardware
from ...engine.plan.resolve import cluster_for
from ...engine.plan.sampling import sample_documents
from ...engine.plan.search import Findings, search
from ...engine.plan.warnings import padding_warning, setting_warnings
from ...parallel_state.errors import Refusal
from .folder import RunsFolder
from .form import PlanForm, preset_path
from .job import Job, in_stage
from .picture import picture
from .wording import blaming, in_page_words

KEPT_SEARCHES = 64


@dataclass(frozen=True)
class StagePlan:
    asked: Config  # It is as the form gives it.
    plan: Plan | None
    error: str = ""  # It says why there is no plan.
    note: str = ""  # It says why the plan has another layout than was asked.

    @property
    def config(self) -> Config:
        if not self.plan:
            return self.asked
        planned = self.plan.config
        return changed(self.asked, memory=planned.memory.model_dump(), **_layout_keys(planned))


@dataclass(frozen=True)
class Proposal:
    job: Job
    stages: dict[str, StagePlan]
    notes: list[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.job.yaml().encode()).hexdigest()


class Planner:
    def __init__(self, folder: RunsFolder) -> None:
        self._folder, self._searching = folder, threading.Lock()
        self._found: dict[str, Findings] = {}
        self._presets = [_preset(name) for name in preset_names()]

    def options(self) -> dict[str, Any]:
        machines = {name: load_hardware(name) for name in built_in_names()}
        return {
            "folder": str(self._folder.root),
            "slurm": bool(shutil.which("sbatch")),
            "presets": self._presets,
            "hardware": [{"name": name, "gib": each.memory_gib} for name, each in machines.items()],
        }

    def plan(self, choices: PlanForm) -> dict[str, Any]:
        proposal = self.propose(choices)
        stages = [{"name": name} | _details(stage) for name, stage in proposal.stages.items()]
        can_run = all(stage.plan for stage in proposal.stages.values())
        return {
            "name": choices.run_name,
            "stages": stages,
            "totals": totals_data(stages) if can_run else None,
            "notes": [in_page_words(note) for note in proposal.notes],
            "yaml": proposal.job.yaml() if can_run else None,
            "digest": proposal.digest,
        }

    def search(self, choices: PlanForm, stage: str = "") -> dict[str, Any]:
        """Lists a stage's layouts, fastest first. Each has the text of the overrides that pick it."""
        (job, _), typed = choices.load(self._folder), choices.typed()
        if stage not in job.stages:
            raise Refusal("The recipe has changed. Reload the page.")
        unpicked, own = typed.without_layout(stage), job.stages[stage]
        with suppress(Refusal):  # Other overrides may need the layout.
            own = choices.model_copy(update={"overrides": unpicked}).load(self._folder)[0].stages[stage]
        found = self._findings(job.stages[stage])
        shown, configured = self._plan_stage(job.stages[stage], typed.gives_layout(stage)).plan, _plan(own).plan
        plans = {_layout_id(plan.config): plan for plan in [*found.ranked, configured, shown] if plan}
        rows = [
            _figures(plan)
            | {
                "overrides": typed.with_layout(stage, plan.config, own),
                "is_own": key == _layout_id(own),
                "is_picked": bool(shown) and key == _layout_id(shown.config),
            }
            for key, plan in plans.items()
        ]
        return {
            "layouts": sorted(rows, key=lambda row: (bool(row["obstacle"]), row["step_s"])),
            "unpicked": unpicked,
            "none_in_time": not found.ranked and found.winner.fits,
            "longest_context": found.longest and found.longest.config.data.seq_len,
            "ranks_that_fit": found.with_more_ranks and found.with_more_ranks.cluster.ranks,
        }

    def propose(self, choices: PlanForm) -> Proposal:
        (job, notes), typed, stages = choices.load(self._folder), choices.typed(), {}
        for name, config in job.stages.items():
            with blaming("overrides"), in_stage(name):  # Only Slurm refuses shared GPUs, and says so itself.
                offline.check_job(changed(config, run={"share_gpus": False}), config.slurm.ranks)
                stages[name] = self._plan_stage(config, typed.gives_layout(name))
        if any(config.slurm.environment for config in job.stages.values()):
            notes.append("Launch passes slurm.environment on. The YAML leaves it out, since it may hold secrets.")
        return Proposal(replace(job, stages={name: stage.config for name, stage in stages.items()}), stages, notes)

    def _plan_stage(self, config: Config, is_typed: bool) -> StagePlan:
        """A layout that was typed or picked stays. A config's own gives way if it does not suit the form."""
        own = _plan(config)
        if is_typed or not (fault := _fault(own.plan)):
            return own
        with suppress(Refusal):
            for fastest in self._findings(config).ranked[:1]:
                if not (own.plan and own.plan.fits and own.plan.step_s <= fastest.step_s):
                    plan = _plan(changed(config, **_layout_keys(fastest.config))).plan
                    return StagePlan(config, plan, note=f"The config's own layout {fault}, so the fastest is picked.")
        return own

    def _findings(self, config: Config) -> Findings:
        """A search ignores the config's layout and name, so picking a layout or naming the run repeats none."""
        config = changed(config, parallel=ParallelConfig().model_dump(), train={"micro_batch": 1})
        key = dump_config(changed(config, run={"dir": "any"}, model={"init": "random"}))
        with self._searching, blaming("overrides"):  # Others use this node too, so searches take turns.
            if key not in self._found:
                in_time = partial(preflight.saves_in_time, config.slurm)
                found = search(config, _cluster(config), sample_documents(config), in_time)
                self._found = dict(list(self._found.items())[1 - KEPT_SEARCHES :]) | {key: found}
            return self._found[key]


def obstacle(plan: Plan) -> str | None:
    """Names what keeps a plan from running: the `device`'s memory, the `host`'s, or on Slurm the `time` to save."""
    if not plan.fits:
        return "device" if plan.peak.bytes > plan.usable_bytes else "host"
    return None if preflight.saves_in_time(plan.config.slurm, plan.longest_step_s) else "time"


def _cluster(config: Config) -> Cluster:
    return cluster_for(config, config.slurm.ranks, config.slurm.hardware)


def _plan(config: Config) -> StagePlan:
    try:
        return StagePlan(config, plan_for(config, _cluster(config), sample_documents(config)))
    except Refusal as error:
        return StagePlan(config, None, error=str(error))


def _fault(plan: Plan | None) -> str | None:
    if not plan:
        return "cannot run on these ranks"
    if not plan.fits:
        return "does not fit"
    lacks_heads = plan.layout.size("tp", "sp") > fewest_heads(plan.config).number
    return "would leave ranks idle" if lacks_heads or padding_warning(plan.config, plan.layout) else None


def _layout_keys(config: Config) -> dict[str, dict[str, Any]]:
    return {"parallel": config.parallel.model_dump(), "train": {"micro_batch": config.train.micro_batch}}


def _layout_id(config: Config) -> str:
    return str(_layout_keys(config))


def _figures(plan: Plan) -> dict[str, Any]:
    words = {"layout": str(plan.layout), "memory_options": report.memory_text(plan), "obstacle": obstacle(plan)}
    return report.as_data(plan) | words


def _details(stage: StagePlan) -> dict[str, Any]:
    config, plan = stage.config, stage.plan
    model, sources = config.model, config.data.train
    origin = {"random": "random weights", "pretrained": f"the weights of {model.hf}"}.get(model.init, model.init)
    given = {
        "model": f"{model.model_type}, {size_in_words(model.spec)}, from {origin}",
        "seq_len": config.data.seq_len,
        "ranks": config.slurm.ranks,
        "machine": config.slurm.hardware,
        "device": config.train.device,
        "data": shlex.join(source.data_name() for source in sources),
        "steps": config.train.steps,
        "step_tokens": config.step_tokens,
        "tokens": config.timetable().tokens_after(config.train.steps),
    }
    if not plan:
        return given | {"error": in_page_words(stage.error)}
    card_gib, refusal = plan.cluster.hardware.memory_gib, offline.verdict(plan)["refusal"]
    warnings = setting_warnings(changed(config, memory=stage.asked.memory.model_dump()), plan.layout, plan.memory)
    return (given | _figures(plan)) | {
        "verdict": in_page_words(refusal) if refusal and plan.fits else report.verdict(plan),
        "notes": [in_page_words(note) for note in (stage.note, *warnings) if note],
        "card_bytes": card_gib and card_gib * GIB,
        "picture": picture(plan),
    }


@lru_cache
def _preset(name: str) -> dict[str, Any]:
    config = load_config(preset_path(name))
    is_job = "nodes" in config.slurm.model_fields_set
    return {"name": name, "parameters": parameter_count(config.model.spec), "is_job": is_job}
