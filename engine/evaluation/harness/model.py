"""Ithaca as a model of the harness. It cuts and windows requests as the harness's Transformers back end does."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ....parallel_state.errors import Refusal
from .process import HarnessSpec
from .text import Text

MESSAGE_TOKENS = 2**22  # Every rank holds a message whole.
MESSAGE_PROMPTS = 128  # A message has at most this many to continue for each data-parallel rank.
NEW_TOKENS = 256  # It is the harness's default.
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}  # Any other value is refused.

Ask = Callable[[dict[str, Any]], Any]  # It sends the ranks a message, and returns their answer.


class IthacaLM(TemplateLM):
    """Sends the harness's requests to the ranks. Without `ask` it only checks them, and its answers mean nothing."""

    def __init__(self, text: Text, spec: HarnessSpec, ask: Ask | None = None) -> None:
        super().__init__()
        self._text, self._ask, self._dp_size, self.max_length = text, ask, spec.dp_size, spec.data.seq_len
        self.cut = self.most_cut = 0  # These count the requests that lost their start, and the most tokens lost.

    @property
    def eot_token_id(self) -> int:
        return self._text.eos

    @property
    def prefix_token_id(self) -> int:
        return self._text.prefix

    @property
    def tokenizer_name(self) -> str:
        return "ithaca"

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._text.render(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, bos = self._text.ids(string), self._text.bos
        return ids if bos is None or add_special_tokens is False or ids[:1] == [bos] else [bos, *ids]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(each.args[0]), self.prefix_token_id, self.max_length, 1))
            for each in requests
        ]
        scores = iter(self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for own in windows for w in own]))
        return [sum(score for score, _ in islice(scores, len(own))) for own in windows]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        sequences, counts = [], [len(continuation) for *_, continuation in requests]
        for (_, context, continuation), count in zip(requests, counts, strict=True):
            if not 0 < count <= self.max_length:
                way_out = "Raise data.seq_len." if count else "Mend the task."
                raise Refusal(f"an answer has {count:,} tokens, with data.seq_len={self.max_length}. {way_out}")
            sequences.append(self._fitted((context or [self.prefix_token_id]) + continuation, self.max_length + 1))
        answers = []
        for part in self._parts(sequences, most=len(sequences)):
            message = {"kind": "likelihood", "sequences": sequences[part], "targets": counts[part]}
            answers += self._answers(message, part, len(sequences), unasked=(0.0, False))
        return [(score, is_greedy) for score, is_greedy in answers]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike, texts, done = defaultdict(list), [""] * len(requests), 0
        for number, request in enumerate(requests):
            alike[json.dumps(_generation_settings(request.args[1]), sort_keys=True)].append(number)
        for key, numbers in alike.items():
            settings = json.loads(key)
            if (room := self.max_length - settings["max_tokens"]) < 1:
                raise Refusal(
                    f"it generates up to {settings['max_tokens']:,} tokens, which leave no room for a prompt in "
                    f"data.seq_len={self.max_length}. Raise data.seq_len."
                )
            encoded = (self.tok_encode(requests[number].args[0]) or [self.prefix_token_id] for number in numbers)
            prompts = [array("i", self._fitted(ids, room)) for ids in encoded]  # Lists would take ten times the memory.
            for part in self._parts(prompts, most=MESSAGE_PROMPTS * self._dp_size):
                message = {"kind": "generation", "prompts": [*map(list, prompts[part])]}
                message |= settings | {"stop_ids": self._text.stop_ids}
                span = slice(done + part.start, done + part.stop)
                answers = self._answers(message, span, len(requests), unasked=[])
                for number, ids in zip(numbers[part], answers, strict=True):
                    texts[number] = postprocess_generated_text(self._text.decode(ids), settings["until"], None)
            done += len(numbers)
        return texts

    def _fitted(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            self.cut, self.most_cut = self.cut + 1, max(self.most_cut, len(ids) - room)
        return ids[-room:]

    def _parts(self, sequences: Sequence[Sequence[int]], most: int) -> Iterator[slice]:
        """Divides the requests among messages, each with enough to keep all data-parallel ranks busy."""
        enough, start, tokens = max(MESSAGE_TOKENS, self.max_length * self._dp_size), 0, 0
        for end, sequence in enumerate(sequences, 1):
            tokens += len(sequence)
            if end == len(sequences) or end - start == most or (tokens >= enough and not (end - start) % self._dp_size):
                yield slice(start, end)
                start, tokens = end, 0

    def _answers(self, message: dict[str, Any], part: slice, total: int, unasked: Any) -> list[Any]:
        if not self._ask:
            return [unasked] * (part.stop - part.start)
        return self._ask(message | {"done": part.start, "total": total})


def _generation_settings(given: dict[str, Any]) -> dict[str, Any]:
    rest: Any = normalize_gen_kwargs(given, NEW_TOKENS)
    until, max_tokens, samples = rest.pop("until"), rest.pop("max_gen_toks"), rest.pop("do_sample")
    temperature, top_k, top_p = rest.pop("temperature", 1.0), rest.pop("top_k", 0), rest.pop("top_p", 1.0)
    if unknown := [f"{key}={value}" for key, value in rest.items() if value not in (None, _WITHOUT_EFFECT.get(key))]:
        raise Refusal(f"it generates with {unknown[0]}, which Ithaca lacks. Remove that from its generation_kwargs.")
    sampling = {"temperature": float(temperature), "top_k": top_k or 0, "top_p": top_p or 1.0} if samples else {}
    return {"until": [stop for stop in until if stop], "max_tokens": max_tokens, "sampling": sampling}
