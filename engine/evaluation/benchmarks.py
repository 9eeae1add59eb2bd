"""Serves lm-evaluation-harness. Rank 0 passes its requests on, and all ranks work out the answers together."""

import json
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ...parallel_state.errors import Failure, Interrupted, Refusal
from ..config.schema import Config
from ..data.tokenizer import Tokenizer, open_tokenizer
from ..generation.generator import Generator
from ..generation.sampling import Sampling
from ..generation.text import declared_stops, document_stops
from ..job.job import Job
from ..job.team import Team
from ..runtime.sharded_model import ShardedModel
from .harness.process import HarnessProcess, HarnessSpec
from .likelihood import log_likelihoods
from .scorer import PROGRESS_EVERY_S, Scorer

Message = dict[str, Any]


class NeedsNetwork(Refusal):
    """A task's data is not on this machine."""

    def __init__(self, fault: str) -> None:
        way_out = "`ithaca submit` fetches data for offline nodes, and a task in eval.task_dir can read local files."
        super().__init__(f"{fault}. Check its paths and the network. {way_out}")
        self.fault = fault


def _check_harness(config: Config) -> None:
    """Makes the checks that need no task."""
    settings, name = config.eval, config.eval.benchmarks[0]
    if not find_spec("lm_eval"):
        raise Refusal(
            f"eval.tasks has {name}, and any task but loss and passkey needs lm-evaluation-harness. "
            'In the checkout, run: pip install -e ".[eval]"'
        )
    if settings.task_dir and not os.path.isdir(os.path.expanduser(settings.task_dir)):
        raise Refusal(f"eval.task_dir={settings.task_dir} is no folder. Name one that has the tasks' .yaml files.")
    if not config.tokenizer:
        raise Refusal(f"{name} needs a tokenizer. Set data.tokenizer to `bytes`, or a Hugging Face folder or hub id.")
    if (longest := max(settings.ruler_lengths, default=0)) > config.data.seq_len:
        raise Refusal(
            f"eval.ruler_lengths has {longest}, but prompts are cut to data.seq_len={config.data.seq_len}. "
            "Raise data.seq_len."
        )


def _stop_ids(config: Config, tokenizer: Tokenizer) -> list[int]:
    """A run that has just begun has no record of how its documents end, so its data is asked too."""
    return declared_stops(config, tokenizer) + (document_stops(config, tokenizer) if config.data.train else [])


class Benchmarks:
    """All ranks make one, and call it together. They also fail together, and stop together if `stops` says so."""

    def __init__(
        self,
        config: Config,
        team: Team,
        note: Callable[[str], None],
        stops: Callable[[], bool] = lambda: False,
        offline: bool = False,
        is_trial: bool = False,
    ) -> None:
        team.lead(lambda: _check_harness(config))
        assert config.tokenizer
        self._team, self._note, self._stops, self._noted_at = team, note, stops, time.monotonic()
        self._tokenizer = team.each(lambda: open_tokenizer(config.tokenizer))
        self._spec = HarnessSpec(
            settings=config.eval,
            data=config.data.model_copy(update={"train": [], "valid": []}),
            tokenizer=config.tokenizer,
            vocab_size=config.model.vocab_size,
            stop_ids=_stop_ids(config, self._tokenizer),
            dp_size=config.parallel.layout(team.size).size("replicas", "dp") if team.group else 1,
            offline=offline,
            is_trial=is_trial,
        )
        self._process: HarnessProcess | None = None  # Only rank 0 has one.
        self._is_open = False

    def open(self) -> list[str]:
        """Loads the tasks and makes their prompts. Returns what is worth saying of them."""

        def start() -> None:
            self._process = HarnessProcess(self._spec, self._team.tick)

        self.close()
        self._team.lead(start)
        message = self._receive("the harness is loading the tasks", Refusal)
        self._is_open = True
        return message["notes"]

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._is_open = None, False

    def score(self, name: str, model: ShardedModel, job: Job) -> Message:
        """Returns the harness's `rows` and `answers` for one name in `eval.tasks`."""
        if not self._is_open:  # The harness failed at an earlier milestone.
            self.open()
        self._is_open, reply = False, name
        while True:
            if self._process:
                self._process.send(reply)
            with job.long_phase("waiting for the harness"):
                message = self._receive(f"{name}: the harness is at work", Failure)
            if message["kind"] == "results":
                self._is_open = True
                return message
            self._progress(f"{name}: answered {message['done']:,} of {message['total']:,} requests")
            answer = self._likelihoods if message["kind"] == "likelihood" else self._continuations
            reply = answer(message, model, job)

    def _likelihoods(self, message: Message, model: ShardedModel, job: Job) -> list[tuple[float, bool]]:
        scorer, seq_len = Scorer(model, job, self._note), self._spec.data.seq_len
        return log_likelihoods(scorer, message["sequences"], message["targets"], seq_len, self._spec.dp_size)

    def _continuations(self, message: Message, model: ShardedModel, job: Job) -> list[list[int]]:
        until, stop_ids = message["until"], set(message["stop_ids"])
        # A token has at least a byte. Decoding may drop the first token's space, or garble half of a character.
        tail = max((len(stop.encode()) for stop in until), default=0) + 4

        def finished(_: int, ids: list[int]) -> bool:
            text = self._tokenizer.backend.decode(ids[-tail:], skip_special_tokens=False) if until else ""
            return ids[-1] in stop_ids or any(stop in text for stop in until)

        sampling = Sampling(**message["sampling"], first_prompt=message["done"])
        return Generator(model, job).complete(message["prompts"], message["max_tokens"], finished, sampling)

    def _receive(self, doing: str, failure: type[Failure]) -> Message:
        """The ranks meet every moment, so that none waits in a collective for as long as the harness works."""

        def check_stop() -> None:
            if self._stops():
                raise Interrupted("stopped while it waited for the harness")

        while (text := self._team.lead(lambda: self._process and self._process.poll())) is None:
            self._team.each(check_stop)
            self._progress(doing)
        if (message := json.loads(text))["kind"] == "error":
            raise (NeedsNetwork if message["needs_network"] and failure is Refusal else failure)(message["message"])
        return message

    def _progress(self, text: str) -> None:
        if time.monotonic() - self._noted_at > PROGRESS_EVERY_S:
            self._noted_at = time.monotonic()
            self._note(text)
