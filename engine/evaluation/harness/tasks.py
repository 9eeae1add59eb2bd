"""Finds and loads the harness's tasks, and scores them as its own command does."""

import difflib
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import lm_eval.utils
import numpy as np
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.config.group import AggMetricConfig
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from ....parallel_state.errors import Refusal
from ...config.evaluation import OWN_TASKS, EvalConfig
from .model import IthacaLM
from .process import HarnessSpec
from .trust import INSTALLED, check_trusted

RULER = INSTALLED / "ruler"
RULER_LENGTH = "max_length"  # Each of RULER's documents has its length in this column.
TRIAL_LENGTH = 4096  # Long prompts take hours to make, and need nothing that short ones do not.
NOT_MEASURED = -1  # RULER gives this for a length that was not asked for.
BOOTSTRAP_DRAWS = 1000  # The harness's 100,000 take minutes for a standard error, while the GPUs wait.


class Catalogue:
    """Knows the tasks that can be named. Making it refuses names that are unknown or would run code."""

    def __init__(self, spec: HarnessSpec) -> None:
        self._settings = settings = spec.settings
        lengths, self.notes = sorted(set(settings.ruler_lengths or [spec.data.seq_len])), []
        self._ruler_lengths = [min(*lengths, TRIAL_LENGTH)] if spec.is_trial else lengths
        self._metadata: dict[str, Any] = {"runner": "ithaca"}  # The manager shares it, unless it is empty.
        self._folder = Path(settings.task_dir).expanduser() if settings.task_dir else None
        self._manager = self._index(installed=False)
        if not all(member in self._manager.task_index for name in settings.benchmarks for member in self._reach(name)):
            self._manager = self._index(installed=True)  # This reads 14,000 files.
        for name in settings.benchmarks:
            if name not in self._manager.task_index:
                raise Refusal(self._unknown(name))
            check_trusted(name, self._files(name))
        if settings.ruler_lengths and not any(map(self._has_ruler, settings.benchmarks)):
            self.notes.append("warning: eval.ruler_lengths has no effect, since eval.tasks has none of RULER's tasks")
        _sandbox_templates()

    def load(self, name: str, tokenizer: str) -> "Benchmark":
        """`tokenizer` is a folder, with which a synthetic task sizes its prompts."""
        lengths = self._ruler_lengths if self._has_ruler(name) else []
        self._metadata.pop("max_seq_lengths", None)  # Other tasks read this key in other ways.
        self._metadata |= {"tokenizer": tokenizer} | ({"max_seq_lengths": lengths} if lengths else {})
        _seed()
        loaded = self._manager.load([name])
        for group in loaded.get("groups", {}).values():
            if lengths and group.name == "ruler":  # Its own mean covers the length 4,096 alone.
                group.aggregate_metric_list = [AggMetricConfig(str(each), weight_by_size=False) for each in lengths]
        return Benchmark(name, loaded, self._settings, is_ruler=bool(lengths))

    def _index(self, installed: bool) -> TaskManager:
        return TaskManager(include_path=self._folder, include_defaults=installed, metadata=self._metadata)

    def _reach(self, name: str) -> set[str]:
        """Returns a name with those of all its members, at any depth."""
        found, waiting = set(), [name]
        while waiting:
            if (name := waiting.pop()) not in found and (entry := self._manager.task_index.get(name)):
                waiting += _members(entry.cfg) if entry.cfg else entry.tags
            found.add(name)
        return found

    def _files(self, name: str) -> list[Path]:
        entries = map(self._manager.task_index.get, sorted(self._reach(name)))
        return [entry.yaml_path for entry in entries if entry and entry.yaml_path]

    def _has_ruler(self, name: str) -> bool:
        return any(file.resolve().parent == RULER for file in self._files(name))

    def _unknown(self, name: str) -> str:
        problem = f"eval.tasks has {name!r}, which is no task of the harness"
        problem += f" or of eval.task_dir={self._folder}" if self._folder else ""
        for file in sorted(self._folder.glob("**/*.yaml")) if self._folder else ():
            try:
                load_yaml(file, resolve_func=False)
            except Exception as error:  # The harness passes over such a file without a word.
                return f"{problem}, where {file} cannot be read: {' '.join(str(error).split())[:300]}. Mend it."
        near = difflib.get_close_matches(name, [*OWN_TASKS, *self._manager.all_tasks], 3)
        guess = f" Did you mean {' or '.join(near)}?" if near else ""
        return f"{problem}.{guess} `lm-eval ls tasks` lists them, and eval.task_dir adds a folder of .yaml files."


class Benchmark:
    """Holds what one name in `eval.tasks` stands for: a task, or the tasks of a group or a tag."""

    def __init__(self, name: str, loaded: Any, settings: EvalConfig, is_ruler: bool) -> None:
        self._name, self._loaded, self._settings, self._is_ruler = name, loaded, settings, is_ruler
        self._tasks: dict[str, Any] = loaded["tasks"]
        self._zero_shot = [name for name, task in self._tasks.items() if task.get_config("num_fewshot") == 0]
        for name, task in self._tasks.items():
            if getattr(task, "MULTIMODAL", False):
                raise Refusal(f"{name} has images or sound, and Ithaca's models read only text. Leave it out.")
            if settings.fewshot is not None and name not in self._zero_shot:
                task.set_config("num_fewshot", settings.fewshot)
        self._documents = {name: self._first_documents(task) for name, task in self._tasks.items()}

    def check(self, model: IthacaLM) -> list[str]:
        """Makes and tokenises every prompt, for a `model` that has no ranks to ask. Returns what is worth saying."""
        self._seed()
        count, chat = 0, self._settings.chat
        for name, task in self._tasks.items():
            task.build_all_requests(
                samples=self._documents[name],
                apply_chat_template=chat,
                fewshot_as_multiturn=True,
                chat_template=model.apply_chat_template if chat else None,
            )
            by_type = defaultdict(list)
            for request in task.instances:
                by_type[request.request_type].append(request)
            count += sum(len(getattr(model, kind)(requests)) for kind, requests in by_type.items())
        tasks = f"{len(self._tasks):,} tasks, " * (len(self._tasks) > 1)
        notes = [f"{self._name}: {tasks}{count:,} request{'s' * (count != 1)}"]
        if model.cut:
            notes.append(
                f"warning: {model.cut:,} of {self._name}'s requests do not fit data.seq_len={model.max_length}, and "
                f"lose up to {model.most_cut:,} tokens at their start"
            )
        if self._settings.fewshot and self._zero_shot:
            notes.append(f"warning: eval.fewshot has no effect on {self._zero_shot[0]}, which fixes its own at 0")
        return notes

    def score(self, model: IthacaLM) -> dict[str, Any]:
        """Returns a row for each metric of each task and group, and one for each document's answers."""
        self._seed()
        results: Any = evaluate(
            lm=model,
            task_dict=self._loaded,
            samples=self._documents if self._settings.limit else None,
            bootstrap_iters=BOOTSTRAP_DRAWS,
            apply_chat_template=self._settings.chat,
            fewshot_as_multiturn=True,
            confirm_run_unsafe_code=True,  # `check_trusted` has let it pass.
        )
        answers = [
            {"task": name}
            | {key: each[key] for key in ("doc_id", "target", "filter", "resps", "filtered_resps", *each["metrics"])}
            for name, documents in results["samples"].items()
            for each in documents
        ]
        names = [*self._loaded.get("groups", ()), *self._tasks]
        return {"rows": [row for name in names for row in self._rows(name, results)], "answers": answers}

    def _rows(self, name: str, results: dict[str, Any]) -> Iterator[dict[str, Any]]:
        figures = results["results"][name]
        for key, value in figures.items():
            metric, _, filter_name = key.partition(",")
            is_score = filter_name and not metric.endswith("_stderr") and isinstance(value, int | float | np.number)
            if is_score and not (self._is_ruler and value == NOT_MEASURED):
                error = figures.get(f"{metric}_stderr,{filter_name}")
                yield {
                    "task": name,
                    "metric": key.removesuffix(",none"),
                    "value": float(value),
                    "stderr": float(error) if isinstance(error, float | np.number) else None,
                    "documents": figures["sample_len"],
                    "fewshot": results["n-shot"].get(name, 0 if name in self._tasks else None),
                    "version": results["versions"].get(name),
                }

    def _first_documents(self, task: Any) -> Any:
        """The harness's own limit would keep only the documents of RULER's first length."""
        if not (limit := self._settings.limit):
            return None
        documents = task.eval_docs
        if not (self._is_ruler and RULER_LENGTH in documents.features):
            return list(range(min(limit, len(documents))))
        seen, kept = Counter(), []
        for number, length in enumerate(documents[RULER_LENGTH]):
            seen[length] += 1
            kept += [number] * (seen[length] <= limit)
        return kept

    def _seed(self) -> None:
        """Every milestone gets the same examples."""
        _seed()
        for task in self._tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def _seed() -> None:
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)


def _members(definition: dict[str, Any]) -> list[str]:
    """Lists what a group names, also in the groups that it defines in place."""
    names = []
    for member in members if isinstance(members := definition.get("task"), list) else ():
        is_dict = isinstance(member, dict)
        names += [str(member.get("group", member.get("task"))), *_members(member)] if is_dict else [str(member)]
    return names


def _sandbox_templates() -> None:
    """The harness renders a task's templates with plain Jinja, which can run any code, and has no setting for that.

    It also compiles a template anew for each document, which takes most of its time.
    """
    sandbox: Any = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    sandbox.filters |= lm_eval.utils.env.filters
    sandbox.from_string = lru_cache(1024)(sandbox.from_string)
    lm_eval.utils.env = sandbox
