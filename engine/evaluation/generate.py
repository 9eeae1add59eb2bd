"""`ithaca generate` continues one prompt. Like `ithaca eval`, it may run beside the job that writes its weights."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack

from ...parallel_state.errors import Failure, Interrupted
from ..config.schema import Config
from ..generation.generator import Generator
from ..generation.request import Request
from ..generation.text import Encoded, Transcript, encode, tokenizer_of
from ..job.job import Job
from ..job.report import say, show
from ..job.team import Team
from ..plan.estimate import changed
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import start_runtime
from ..runtime.sharded_model import ShardedModel
from ..runtime.summary import device_name
from ..weights.model_record import ModelRecord
from .weights import for_its_weights, load_weights, names_of, weights_pinned, weights_warnings

_ENDINGS = {"stop": " The model ended its answer.", "length": " It was cut off at --max-tokens.", "interrupted": ""}


def generate(config: Config, job: Job, request: Request) -> None:
    """Rank 0 writes the answer to standard output, and all else to standard error. All ranks call it."""
    team = Team(job.host_group, job.tick)
    note: Callable[[str], None] = say if job.rank == 0 else lambda text: None
    with ExitStack() as stack:
        with job.long_phase("starting"):
            stack.enter_context(weights_pinned(config, team, "generation"))
            config, inherited = for_its_weights(config, team)
            prompt = Encoded._make(team.lead(lambda: [*encode(request.prompt, config)]))
            for line in [*inherited, *prompt.notes]:
                note(line)
            if len(prompt.ids) > (known := _known_context(config)):
                note(f"warning: the prompt has {len(prompt.ids):,} tokens, and the model knows up to {known:,}")
            config = _sized_for(config, len(prompt.ids), request.max_tokens)
            runtime = start_runtime(config, job)
            stack.enter_context(explained_out_of_memory(config, runtime))
            model = ShardedModel(config, runtime, job.beat)
            source = load_weights(config, model, team, note)
            for line in weights_warnings(source, config.saves_in, valid_share=0):
                note(line)
        note(
            f"Weights: {names_of(source, config)[1]}. Layout: {runtime.groups.layout} on "
            f"{device_name(job.device)}, {runtime.dtype}. Prompt: {'a chat turn' if prompt.is_chat else 'plain text'}. "
            f"Decoding: {request.sampling}."
        )
        answer = team.each(lambda: _Answer(config, prompt, request, job) if job.rank == 0 else None)

        def finished(_: int, tokens: list[int]) -> bool:
            if answer:
                answer.add(tokens[-1])
            return tokens[-1] in prompt.stops

        try:
            [written] = Generator(model, job).complete([prompt.ids], request.max_tokens, finished, request.sampling)
        except Interrupted:
            if team.lead(lambda: answer and answer.has_no_reader):
                return
            team.each(lambda: answer and answer.end("interrupted"))
            raise Failure("stopped before the answer's end.") from None
        if answer:
            answer.end("stop" if written[-1] in prompt.stops else "length")
        if len(prompt.ids) <= known < len(prompt.ids) + len(written) - 1:
            note(f"warning: the answer goes on past the {known:,} tokens of context that the model knows")


class _Answer:
    """Shows the tokens as they come, and times them."""

    def __init__(self, config: Config, prompt: Encoded, request: Request, job: Job) -> None:
        self._prompt, self._as_json, self._job = prompt, request.as_json, job
        self._transcript = Transcript(tokenizer_of(config), [] if prompt.is_chat else prompt.ids)
        self._tokens, self._times = list[int](), [time.perf_counter()]
        self.has_no_reader = False

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._times.append(time.perf_counter())
        if token not in self._prompt.stops:
            self._stream(self._transcript.add(token))

    def end(self, reason: str) -> None:
        if not (tokens := self._tokens):
            return
        self._stream(self._transcript.flush() + "\n")
        start, first, *later = self._times
        later_s = (later[-1] - first) / len(later) if later else None
        pace = "" if later_s is None else f", and each later one {1000 * later_s:,.0f} ms"
        counts = f"Tokens: {len(self._prompt.ids):,} in, {len(tokens):,} out."
        say(f"{counts} The first took {first - start:,.1f} s{pace}.{_ENDINGS[reason]}")
        if self._as_json:
            result = {
                "text": self._transcript.text,
                "token_ids": tokens,
                "finish_reason": reason,
                "prompt_tokens": len(self._prompt.ids),
                "first_token_s": first - start,
                "later_token_s": later_s,
            }
            self._write(json.dumps(result) + "\n")

    def _stream(self, text: str) -> None:
        if not self._as_json:
            self._write(text)

    def _write(self, text: str) -> None:
        try:
            show(text, end="")
        except BrokenPipeError:  # The reader, such as `head`, has had enough.
            self.has_no_reader = True
            self._job.request_stop()


def _sized_for(config: Config, prompt_tokens: int, max_tokens: int) -> Config:
    """Memory is planned for this one prompt. Only dynamic RoPE reads the length, and it gets no less than it had."""
    scaling = config.model.rope_scaling
    is_dynamic = scaling and scaling.rope_type == "dynamic"
    length = max(config.data.seq_len, prompt_tokens + max_tokens) if is_dynamic else prompt_tokens
    one_sample = {"global_batch": 1, "micro_batch": 1, "global_batch_tokens": None, "batch_schedule": None}
    return changed(config, data={"seq_len": length}, train=one_sample | {"tokens": None, "compile": False})


def _known_context(config: Config) -> int:
    """A model that did not begin as random weights may know a longer context than any of its stages had."""
    trained, model = ModelRecord.inherited_by(config).trained_length, config.model
    return trained if trained > 1 and model.init == "random" else max(trained, model.longest_context)
