"""Answers the page's requests for plans."""

import shlex
import shutil
import threading
from functools import lru_cache, partial
from typing import Any

from ...engine.cluster import offline, preflight
from ...engine.config.dump import dump_config
from ...engine.config.load import load_config
from ...engine.config.presets import preset_names
from ...engine.plan import report
from ...engine.plan.estimate import Plan, changed, plan_for
from ...engine.plan.flops import parameter_count
from ...engine.plan.hardware import GIB, built_in_names, load_hardware
from ...engine.plan.sampling import sample_documents
from ...engine.plan.search import search
from ...parallel_state.errors import Refusal
from .folder import RunsFolder
from .form import PlanForm, blaming, new_run, preset_path
from .picture import picture


class Planner:
    def __init__(self, folder: RunsFolder) -> None:
        self._folder, self._searching = folder, threading.Lock()
        self._search = lru_cache(64)(self._ranking)
        self._presets = [_preset(name) for name in preset_names()]

    def options(self) -> dict[str, Any]:
        machines = {name: load_hardware(name) for name in built_in_names()}
        return {
            "folder": str(self._folder.root),
            "slurm": bool(shutil.which("sbatch")),
            "presets": self._presets,
            "hardware": [{"name": name, "gib": each.memory_gib} for name, each in machines.items()],
        }

    def plan(self, choices: PlanForm, name: str = "") -> dict[str, Any]:
        config, cluster = choices.load(self._folder)
        config = changed(config, run={"dir": str(new_run(self._folder, name or choices.preset))})
        with blaming("overrides"):
            offline.check_job(config, cluster.ranks)
        with blaming("layout"):
            plan = plan_for(config, cluster, sample_documents(config))
        return _figures(plan) | {
            "verdict": report.verdict(plan),
            "card_bytes": cluster.hardware.memory_gib and cluster.hardware.memory_gib * GIB,
            "steps": config.train.steps,
            "step_tokens": config.step_tokens,
            "picture": picture(plan),
            "yaml": dump_config(config),
        }

    def search(self, choices: PlanForm) -> dict[str, Any]:
        with self._searching:  # Others use this node too, so searches take turns.
            return self._search(choices.model_copy(update={"layout": ""}))

    def _ranking(self, choices: PlanForm) -> dict[str, Any]:
        config, cluster = choices.load(self._folder)
        documents = sample_documents(config)
        with blaming("overrides"):
            offline.check_job(changed(config, run={"dir": str(new_run(self._folder, choices.preset))}), cluster.ranks)
            findings = search(config, cluster, documents, partial(preflight.saves_in_time, config.slurm))
        try:
            own = _figures(plan_for(config, cluster, documents))
        except Refusal as error:
            own = {"error": str(error)}
        return {
            "own": own,
            "ranked": [
                _figures(plan) | {"overrides": shlex.join(report.overrides(plan, config))} for plan in findings.ranked
            ],
            "longest_context": findings.longest and findings.longest.config.data.seq_len,
            "ranks_that_fit": findings.with_more_ranks and findings.with_more_ranks.cluster.ranks,
        }


def _figures(plan: Plan) -> dict[str, Any]:
    data = report.as_data(plan) | offline.verdict(plan)
    return data | {"layout": str(plan.layout), "memory_options": report.memory_text(plan)}


@lru_cache
def _preset(name: str) -> dict[str, Any]:
    config = load_config(preset_path(name))
    is_recipe = "nodes" in config.slurm.model_fields_set
    return {
        "name": name,
        "parameters": parameter_count(config.model.spec),
        "seq_len": config.data.seq_len,
        "ranks": config.slurm.ranks if is_recipe else None,
        "data": shlex.join(source.path for source in config.data.train),
    }
