"""Reads conversations as runs of checkpoint format 1 did. Those must keep their tokens, so nothing here may change."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...config.data import DataConfig
from ...config.schema import TokenizerSource
from ..boundaries import Reading
from ..tokenizer import ByteTokenizer
from .answers import MAX_UNMARKED_ANSWERS, REASONING, shared_length
from .formats import BadRecord, Chat, Completion, Message, parse
from .template import MARKS, PLAIN, ChatTokenizer, Encoded, with_fixed_date

_STAND_IN: Message = {"role": "assistant", "content": "\U000f0000"}


def parse_format_1(record: dict[str, Any], is_table: bool) -> Chat | Completion | None:
    return parse(_without_gaps(record) if is_table else record)


def _without_gaps(value: Any, kept_levels: int = 2) -> Any:
    if isinstance(value, list):
        return [_without_gaps(item, kept_levels) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: _without_gaps(v, kept_levels - 1) for k, v in value.items() if v is not None or kept_levels > 0}


class Format1Tokenizer(ChatTokenizer):
    """The ids are `AutoTokenizer`'s, and a conversation is always one document."""

    def __init__(self, data: DataConfig, source: TokenizerSource | None, reading: Reading) -> None:
        super().__init__(data, source, reading)
        self.today = ChatTokenizer(data, source, reading)
        """A new run would use this one, so the user can be told where the two differ."""

    def encode(self, record: Chat | Completion) -> list[Encoded] | None:
        if isinstance(record, Chat) and self.template == PLAIN:  # That template wrote no reasoning in format 1.
            record = replace(record, messages=[{k: m[k] for k in m if k not in REASONING} for m in record.messages])
        is_plain = isinstance(record, Completion)
        self.has_turns |= not is_plain
        text = record.prompt + record.completion if is_plain else self._apply(record, record.messages)
        if not self.may_fit(text):
            return None
        ids, learned = self._plain(record.prompt, text) if is_plain else self._chat(record, text)
        return [Encoded(ids, learned)] if len(ids) <= self.longest else None

    def _plain(self, prompt: str, text: str) -> tuple[list[int], np.ndarray]:
        ids = self.tokenizer.encode(text.removesuffix(eos := self.tokenizer.eos_token) + eos, verbose=False)
        return ids, np.arange(len(ids)) >= shared_length(self.tokenizer.encode(prompt, verbose=False), ids)

    def _chat(self, chat: Chat, text: str) -> tuple[list[int], np.ndarray]:
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        learned = np.zeros(len(ids := found["input_ids"]), bool)
        if len(ids) > self.longest:
            return ids, learned
        learns_all = len(chat.answers) == sum(message["role"] == "assistant" for message in chat.messages)
        if learns_all and MARKS.search(self._template(chat)):
            learned[:] = self._apply(chat, chat.messages, True, return_assistant_tokens_mask=True)["assistant_masks"]
        elif len(chat.answers) > MAX_UNMARKED_ANSWERS:
            raise BadRecord("it has too many answers")
        else:
            ends = np.array([end for _, end in found["offset_mapping"]])
            for index in chat.answers:
                learned[slice(*np.searchsorted(ends, self._span(chat, index, text), side="right"))] = True
        without_calls = None
        if any("tool_calls" in chat.messages[index] for index in chat.answers):
            with suppress(BadRecord):
                without_calls = self._apply(chat, [{k: m[k] for k in m if k != "tool_calls"} for m in chat.messages])
        if without_calls == text:
            raise BadRecord("the chat template leaves its tool calls out")
        return ids, learned

    def _span(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        before, answer, after = chat.messages[:index], chat.messages[index], chat.messages[index + 1 :]
        if "add_generation_prompt" in self._template(chat):
            with suppress(BadRecord):
                turn = self._apply(chat, [*before, answer]) if after else text
                prompt = self._apply(chat, before, add_generation_prompt=True)
                if text.startswith(turn) and turn.startswith(prompt):
                    return len(prompt), len(turn)
        other = self._apply(chat, [*before, _STAND_IN, *after])
        start = shared_length(text, other)
        end = len(text) - shared_length(text[start:][::-1], other[start:][::-1])
        return start, end + shared_length(text[end : end + len(self._closing)], self._closing)

    @cached_property
    def _closing(self) -> str:
        probe = Chat([{"role": "user", "content": "?"}, _STAND_IN], [1], None, {})
        written = self._apply(probe, probe.messages).partition(_STAND_IN["content"])[2]
        head, eos, rest = written.partition(self.tokenizer.eos_token or ByteTokenizer.eos_token)
        return head + eos + rest.removesuffix(rest.lstrip())

    def _template(self, chat: Chat) -> str:
        if isinstance(template := self.template, dict):
            template = template.get("tool_use" if chat.tools else "default") or next(iter(template.values()))
        return with_fixed_date(template)

    def _apply(self, chat: Chat, messages: list[Message], tokenize: bool = False, **options: bool) -> Any:
        template = self._template(chat)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=chat.tools,
                chat_template=template,
                tokenize=tokenize,
                return_dict=tokenize,
                tokenizer_kwargs={"verbose": False},
                **options,
                **self.settings.variables | chat.variables,
            )
        except Exception as error:  # A template can raise anything.
            raise BadRecord(f"the chat template fails on it ({str(error)[:300]})") from None
