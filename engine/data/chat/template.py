"""Renders a conversation as Transformers' `apply_chat_template` does, tokenises it and marks its answers."""

import json
import os
import re
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....parallel_state.errors import Refusal
from ....parallel_state.textfiles import read_text
from ...config.data import DataConfig
from ...config.model import ModelConfig
from ...config.schema import TokenizerSource
from ..boundaries import END_OF_TEXT, Boundaries, Reading, choose_boundaries
from ..tokenizer import Tokenizer, tokenizer_named
from .answers import STAND_IN, Answers, Span, refuse_tags, shared_length
from .formats import BadRecord, Chat, Completion, Message
from .tokens import Encoder, as_text, follow_settings, load_tokenizer

PLAIN = """\
{{- bos_token or '' }}
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
  {{- message.role | capitalize + ':\\n' }}
  {%- if message.role == 'assistant' %}
    {%- set reasoning = message.reasoning_content or message.thinking or message.reasoning %}
    {%- generation %}
      {%- if reasoning %}{{ '<think>\\n' ~ reasoning ~ '\\n</think>\\n\\n' }}{% endif %}
      {{- message.content + (message.tool_calls | tojson if message.tool_calls else '') + eos_token }}
    {%- endgeneration %}
  {%- else %}
    {{- message.content + '\\n\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}
"""
MAX_TEMPLATE_BYTES = 2**20
MAX_TOKEN_CHARACTERS = 64  # Text that is too long even at this rate is not tokenised, which would take much memory.
# Some templates write today's date. The tokens must be the same on every rank and after a resume.
TODAY = datetime(2024, 7, 26)
MARKS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_QUESTION = "zqxquestionxqz"


class Encoded(NamedTuple):
    ids: list[int]
    learned: np.ndarray


class Turns(NamedTuple):
    """Describes how a template ends an answer."""

    end: int | None
    """Generation must stop at this token."""
    ends_with_next: bool = False
    """That token is written only as the start of the next turn, as by GLM's templates. A last answer is given it."""
    overhang: str = ""
    """A template that always opens another turn writes this after the last answer."""


class ChatTokenizer:
    def __init__(self, data: DataConfig, source: TokenizerSource | None, reading: Reading | None = None) -> None:
        if not source:
            raise Refusal("Conversations need a tokenizer. Set data.tokenizer: `bytes`, a folder or a hub id.")
        chosen = reading or data
        (self._source, self._key), self.ends = source, (chosen.bos, chosen.eos)
        self.settings, self.longest = data.chat, data.seq_len + 1
        self.tokenizer = load_tokenizer(self._source, self._key)
        """Transformers' tokenizer gives the template and the special tokens' names. Its ids are not used."""
        self.boundaries: Boundaries | None = None
        """This is set once a plain prompt with its completion has been encoded."""
        self.has_turns = False
        """This is set once a conversation has gone through the template."""
        self.unwritten: set[str] = set()
        """Names what the template has left out, as it will at inference."""
        self.needs = 0
        """This is the least `longest` that all records since it was last reset would have fitted."""

    @property
    def source(self) -> str:
        return self._source

    @cached_property
    def template(self) -> str | dict[str, str]:
        """Finds the chat template. Some tokenizers have several, by name."""
        if self.settings.template:
            return named_template(self.settings.template, "data.chat.template")
        return _required(self.settings._inherited_template or self.own_template, f"{self._key}={self._source}")

    @property
    def own_template(self) -> str | dict[str, str] | None:
        return PLAIN if self._source == "bytes" else self.tokenizer.chat_template

    def template_for(self, tools: bool) -> str:
        if isinstance(template := self.template, str):
            return with_fixed_date(template)
        if name := next((name for name in ["tool_use"] * tools + ["default"] if name in template), None):
            return with_fixed_date(template[name])
        if len(template) == 1:
            return with_fixed_date(*template.values())
        raise Refusal(
            f"The chat templates are named {', '.join(sorted(template))}, and none is `default`. "
            "Set data.chat.template to the .jinja file of one."
        )

    def end_of_turn(self) -> int | None:
        """Returns the token at which generation must stop."""
        try:
            return self._turns.end
        except BadRecord:  # Prompts with completions need no template that works.
            return None

    def probe_ids(self) -> list[int] | None:
        """Encodes a short conversation, which shows the special tokens that the template writes."""
        try:
            return self._encoder.encode(self._probe(2)).ids
        except BadRecord:
            return None

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Encodes a conversation as it is trained, up to where the next answer begins."""
        try:
            chat = Chat(as_text(messages, self._delimiters), [], None, {})
            return self._encoder.encode(self._render(chat, True)[0]).ids
        except BadRecord as error:
            raise Refusal(f"The prompt cannot be written as a conversation: {error}.") from None

    def largest_id(self) -> int:
        """This counts the tokens that only `tokenizer_config.json` adds."""
        return max(self._encoder.backend.get_vocab().values())

    def unlearnable_end(self, base: ModelConfig) -> str | None:
        """Returns a fault if the frozen head of a base model may never have seen the token that ends an answer."""
        is_chosen = self.settings.template or self.settings._inherited_template
        if base.init != "pretrained" or not self.has_turns or is_chosen or (end := self.end_of_turn()) is None:
            return None
        generation = self._own.settings("generation_config.json")
        stops = base.eos_token_id, self.tokenizer.eos_token_id, generation.get("eos_token_id")
        if any(end in np.ravel(np.array(stop)) for stop in stops):
            return None
        return (
            f"The chat template ends an answer with {self._own.token(end)!r}, at which {base.hf} does not stop. "
            "Adapters leave the head frozen, so they may never learn to write it. Start from the chat model, or set "
            f"data.chat.template=plain; or, if the model knows that token, data.chat.template={base.hf}."
        )

    def may_fit(self, text: str) -> bool:
        if not self._fits(-(-len(text) // MAX_TOKEN_CHARACTERS)):
            return False
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"it holds half of a character, {text[error.start]!a}. Remove or complete it") from None
        return True

    def encode(self, record: Chat | Completion) -> list[Encoded] | None:
        """Returns the record's documents, or None if one does not fit a sample."""
        refuse_tags(record)
        return self._encode_plain(record) if isinstance(record, Completion) else self._encode_chat(record)

    def _fits(self, tokens: int) -> bool:
        self.needs = max(self.needs, tokens)
        return tokens <= self.longest

    def _encode_plain(self, record: Completion) -> list[Encoded] | None:
        """Encodes it as a document of raw text. A BOS or EOS that the record spells itself is not repeated."""
        if not self.may_fit(text := record.prompt + record.completion):
            return None
        self.boundaries = self.boundaries or choose_boundaries(tokenizer_named(self._source, self._key), *self.ends)
        (bos, eos), found = self.boundaries, self._encoder.encode(text)
        ids, prompt = found.ids, self._encoder.encode(record.prompt).ids
        learned = np.arange(len(ids)) >= shared_length(prompt, ids)
        self._encoder.refuse_unknown(text, found, learned)
        before = [] if bos is None or ids[:1] == [bos] else [bos]
        after = [] if ids[-1:] == [eos] else [eos]
        ids, learned = before + ids + after, np.pad(learned, (len(before), len(after)), constant_values=(False, True))
        return [Encoded(ids, learned)] if self._fits(len(ids)) else None

    def _encode_chat(self, chat: Chat) -> list[Encoded] | None:
        end, self.has_turns = self._checked_end, True
        messages = [as_text(self._without_its_end(message, end), self._delimiters) for message in chat.messages]
        chat = replace(chat, messages=messages)
        render = partial(self._render, closed=True)
        try:
            text = render(chat, False)[0]
        except BadRecord as error:  # DeepSeek's templates take a call's arguments only as a string of JSON.
            chat = replace(chat, messages=[*map(_with_arguments_as_json, messages)])
            try:
                text = render(chat, False)[0]
            except BadRecord:
                raise error from None
        if not self.may_fit(text) or not self._fits(len(whole := self._encoder.encode(text))):
            return None

        template = self.template_for(bool(chat.tools))
        has_prompt, needs_reasoning = "add_generation_prompt" in template, self.settings.reasoning == "learn"
        answers, documents = Answers(chat, render, has_prompt, self._turns.overhang, needs_reasoning), []
        for document in answers.documents():
            found = whole if document.text == text else self._encoder.encode(document.text)
            if not self._fits(len(found)):
                return None
            documents.append(Encoded(found.ids, self._encoder.learned(document.text, found, document.answers, end)))
        self.unwritten |= answers.unwritten | {f"`{name}`" for name in chat.variables if name not in template}
        return documents

    def _without_its_end(self, message: Message, end: int) -> Message:
        """Some data sets end each answer with the token that the template adds."""
        if message["role"] == "assistant":
            for token in filter(None, (self._encoder.added[end].content, self.tokenizer.eos_token)):
                if (content := message["content"].rstrip()).endswith(token):
                    return message | {"content": content.removesuffix(token)}
        return message

    @cached_property
    def _own(self) -> Tokenizer:
        return tokenizer_named(self._source, self._key)

    @cached_property
    def _encoder(self) -> Encoder:
        follow_settings(self._own, self.tokenizer.added_tokens_decoder)
        return Encoder(self._own.backend)

    @cached_property
    def _checked_end(self) -> int:
        """Returns the token that ends a turn. A fault found here holds for every record, so it refuses the run."""
        templates = "".join(self.template.values()) if isinstance(self.template, dict) else self.template
        if unknown := [name for name in self.settings.variables if name not in templates]:
            raise Refusal(f"data.chat.variables has {unknown[0]!r}, which the chat template never reads. Remove it.")
        if (end := self.end_of_turn()) is None:
            raise Refusal(
                f"The chat template ends an answer with {self._probe(2).partition(STAND_IN)[2]!r:.60}, which holds no "
                f"special token of {self._key}={self._source}, so the tuned model would never stop. "
                "Set data.chat.template to `plain`, or to a template that is made for this tokenizer."
            )
        return end

    @cached_property
    def _turns(self) -> Turns:
        added, words = self._encoder.added, self._encoder.words
        before, _, closing = self._probe(2).partition(STAND_IN)
        last, between = words(closing), words(self._probe(3).partition(STAND_IN)[2].partition(_QUESTION)[0])
        if not last and between and (token := added.get(between[0][0])) and token.special:
            return Turns(between[0][0], ends_with_next=True)
        if not (special := [word for word in last if word[0] in added]):
            return Turns(None)
        if len(last) > 1 and last[-1][0] == words(before)[-1][0]:
            return Turns(special[0][0], overhang=closing[special[0][1] :].lstrip())
        # Cohere's has several: take the last that ends every turn. Phi-3's EOS ends only the conversation.
        always = [word for word in last[: shared_length(last, between)] if word in special]
        return Turns((always[-1] if always else special[0])[0])

    @cached_property
    def _delimiters(self) -> re.Pattern[str]:
        """Matches the special tokens that start or end a text or a turn. Inside a message they count as plain text."""
        ends = [*END_OF_TEXT, self.tokenizer.bos_token or "", self.tokenizer.eos_token or ""]
        known = "".join([self._probe(2), self._probe(3), *ends])
        special = [token.content for token in self._encoder.added.values() if token.special]
        found = [token for token in special if token in known and len(token) > 1 and "think" not in token.lower()]
        return re.compile("|".join(map(re.escape, found)) or "(?!)")

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates for images read a message only as a list of parts."""

        def writes(chat: Chat) -> bool:
            try:
                return STAND_IN in self._write(chat, False)[0]
            except BadRecord:
                return False

        return not any(writes(_probe(2, system)) for system in (False, True)) and writes(_in_parts(_probe(2)))

    @cached_property
    def _after_call(self) -> str:
        """Finds the token that starts a tool's result."""
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": STAND_IN, "arguments": {}}}]}
        messages = [*_probe(1).messages, call, {"role": "tool", "content": _QUESTION}]
        turn, whole = (self._render(Chat(messages[:end], [1], None, {}), False)[0] for end in (2, 3))
        rest = whole[shared_length(turn, whole) :]
        return next((rest[:end] for token, end in self._encoder.words(rest)[:1] if token in self._encoder.added), "")

    def _probe(self, turns: int) -> str:
        try:
            return self._render(_probe(turns), False)[0]
        except BadRecord:
            if turns > 2:  # Some templates take only one question.
                return ""
            return self._write(_probe(turns, system=True), False)[0]  # Some insist on a system prompt.

    def _render(self, chat: Chat, prompt: bool, closed: bool = False) -> tuple[str, list[Span]]:
        """`closed` makes sure that a last answer has the end of its turn."""
        text, marks = self._write(_in_parts(chat) if self._needs_parts else chat, prompt)
        if closed and self._turns.ends_with_next and not prompt and chat.messages[-1]["role"] == "assistant":
            text += (
                self._after_call
                if "tool_calls" in chat.messages[-1]
                else self._encoder.added[self._checked_end].content
            )
        return text, marks

    def _write(self, chat: Chat, prompt: bool) -> tuple[str, list[Span]]:
        """Renders as `apply_chat_template` does, which itself gives the answers only as a mask over its own tokens."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.template_for(bool(chat.tools))
        render: Any = render_jinja_template  # Its annotation lacks the marks.
        try:
            texts, marks = render(
                [chat.messages],
                tools=chat.tools,
                chat_template=template,
                return_assistant_tokens_mask=bool(MARKS.search(template)),
                add_generation_prompt=prompt,
                **self.tokenizer.special_tokens_map | self.settings.variables | chat.variables,
            )
        except Exception as error:  # A template can raise anything.
            raise BadRecord(
                f"the chat template fails on it ({type(error).__name__}: {str(error)[:300]}). "
                "Mend the record, or set data.chat.template"
            ) from None
        return texts[0], marks[0] if marks else []


def named_template(named: str, key: str) -> str | dict[str, str]:
    if named == "plain":
        return PLAIN
    if os.path.isfile(path := Path(named).expanduser()) and path.suffix.lower() != ".json":
        return read_text(path, MAX_TEMPLATE_BYTES)
    return _required(load_tokenizer(named, key).chat_template, f"{key}={named}")


def _required(template: str | dict[str, str] | None, name: str) -> str | dict[str, str]:
    if not template:
        raise Refusal(
            f"{name} has no chat template. Set data.chat.template to `plain`, to a .jinja file, or to the folder or "
            "hub id of a chat model with this vocabulary."
        )
    return template


def settings_digest(tokenizer: Tokenizer) -> str:
    """Digests the files that name a tokenizer's special tokens."""
    settings = [tokenizer.settings(name) for name in ("tokenizer_config.json", "special_tokens_map.json")]
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())


@lru_cache(maxsize=8)
def with_fixed_date(template: str) -> str:
    return _CLOCK.sub(lambda call: repr(TODAY.strftime(call[2])), template)


def _probe(turns: int, system: bool = False) -> Chat:
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": STAND_IN}
    return Chat([{"role": "system", "content": "?"}] * system + [question, answer, question][:turns], [], None, {})


def _in_parts(chat: Chat) -> Chat:
    return replace(chat, messages=[m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat.messages])


def _with_arguments_as_json(message: Message) -> Message:
    calls = [
        call | {"function": (f := call["function"]) | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
