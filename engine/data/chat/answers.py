"""Finds the answers in the text that a chat template writes.

Each text of a conversation gets a tag before it is rendered. The tags show what the template keeps, and they line up
the whole conversation with its beginnings, which many templates write otherwise.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from .formats import BadRecord, Chat, Message

MAX_UNMARKED_ANSWERS = 1000  # Without {% generation %} marks, a conversation is rendered anew for each answer.
STAND_IN = "zqxanswerxqz"
REASONING = ("reasoning_content", "thinking", "reasoning")
# Tags are plain letters, which no filter escapes. They go inside a word, where they change no markup and no margin.
_TAG = re.compile(r"zqx(-?\d+)(text|reasoning|call\d+)xqz")
_FIRST_LETTER = re.compile(r"(?<![^\s\"'(>])[^\W_]|\S(?=\s*\Z)")
_HALF_A_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")

Span = tuple[int, int]


class Tag(NamedTuple):
    message: int
    part: str

    def __str__(self) -> str:
        return f"zqx{self.message}{self.part}xqz"


TOOLS = Tag(-1, "text")


@dataclass(frozen=True)
class Rendered:
    """Holds a template's output without the tags, and where they stood."""

    text: str
    tags: dict[Tag, int]
    """Maps each tag to the offset at which it first stood, in the order of the text."""

    @classmethod
    def of(cls, tagged: str) -> "Rendered":
        tags, removed = {}, 0
        for match in _TAG.finditer(tagged):
            tags.setdefault(Tag(int(match[1]), match[2]), match.start() - removed)
            removed += len(match[0])
        return cls(_TAG.sub("", tagged), tags)

    @cached_property
    def ranks(self) -> dict[int, list[int]]:
        """Maps each message to the indices of its tags in `tags`."""
        ranks: dict[int, list[int]] = {}
        for rank, tag in enumerate(self.tags):
            ranks.setdefault(tag.message, []).append(rank)
        return ranks


class Document(NamedTuple):
    text: str
    answers: list[Span]


Render = Callable[[Chat, bool], tuple[str, list[Span]]]
"""Takes a conversation and whether to add the generation prompt. Returns the text and its {% generation %} spans."""


class Answers:
    def __init__(self, chat: Chat, render: Render, has_prompt: bool, overhang: str, needs_reasoning: bool) -> None:
        """`has_prompt` says that the template has a generation prompt. `overhang` is its text after the last turn."""
        self._plain, self._render, self._has_prompt, self._overhang = chat, render, has_prompt, overhang
        self._tagged = _tagged(chat, needs_reasoning)
        self._given = list(Rendered.of(repr((self._tagged.tools, self._tagged.messages))).tags)
        self._context = {
            tag for tag in self._given if tag == TOOLS or chat.messages[tag.message]["role"] in ("system", "developer")
        }
        self._own: dict[int, set[Tag]] = {index: set() for index in range(-1, len(chat.messages))}
        for tag in self._given:
            self._own[tag.message].add(tag)
        self.unwritten: set[str] = set()
        """Names what the template leaves out, at inference too, and the answers can do without."""

    def documents(self) -> list[Document]:
        """Most conversations are one document. An answer of which that drops something gets one that ends with it."""
        pending, end, documents = self._plain.answers, len(self._plain.messages), []
        while pending:
            whole = self._rendered(end)
            served = [index for index in pending if self._is_whole(index, whole)]
            if served:
                documents.append(self._document(served, end, whole))
            if end == pending[-1] + 1 and pending[-1] not in served:
                served.append(pending[-1])
                documents.append(self._after_its_prompt(pending[-1], whole))
            pending = sorted(set(pending) - set(served))
            end = pending[-1] + 1 if pending else 0
        return documents[::-1]

    def _is_whole(self, index: int, whole: Rendered) -> bool:
        """Tells whether the answer is all there, in one piece, and after the system prompt and the tools."""
        own, context = self._own[index], {tag for tag in self._context if tag.message < index}
        if len(whole.tags) < len(self._given) and not own | context <= whole.tags.keys():
            own, context = self._written(index)
            if not own | context <= whole.tags.keys():
                return False
        if not (ranks := whole.ranks.get(index)):
            return True
        first = min(whole.tags[tag] for tag in self._own[index] if tag in whole.tags)
        return ranks[-1] - ranks[0] < len(ranks) and all(whole.tags[tag] <= first for tag in context)

    def _written(self, index: int) -> tuple[set[Tag], set[Tag]]:
        """Returns the tags that the template writes for an answer while it is the last, and for its context."""
        own = self._own[index] & self._rendered(index + 1).tags.keys()
        seen = self._rendered(index, True).tags if index else {}
        context = {tag for tag in self._context if tag.message < index}
        for tag in sorted((self._own[index] - own) | (context - seen.keys())):
            if tag == TOOLS:
                self.unwritten.add("`tools`")
            elif tag == (index, "text") and any(other.part.startswith("call") for other in own):
                self.unwritten.add("text beside a tool call")
            else:
                raise self._left_out(tag)
        return own, context & seen.keys()

    def _document(self, served: list[int], end: int, whole: Rendered) -> Document:
        messages = self._plain.messages[:end]
        for tag in self._given:
            is_lost = tag not in whole.tags and tag not in self._context and tag.message < served[-1]
            if is_lost and messages[tag.message]["role"] != "assistant":
                raise self._left_out(tag)
        text, marks = self._render(replace(self._plain, messages=messages), False)
        if marks and len(served) == sum(message["role"] == "assistant" for message in messages):
            return Document(text, marks)
        if len(served) > MAX_UNMARKED_ANSWERS:
            raise BadRecord(
                f"it has {len(served):,} answers, over the limit of {MAX_UNMARKED_ANSWERS:,}. "
                "Split it, or set data.chat.template to one that marks the answers with {% generation %}"
            )
        tagged = text == whole.text  # The tags may mislead a template that looks into the texts.
        spans = [self._span(index, whole if tagged else Rendered(text, {}), tagged) for index in served]
        if marks:
            spans = [(max(a, c), min(b, d)) for a, b in spans for c, d in marks if max(a, c) < min(b, d)]
        return Document(text, spans)

    def _after_its_prompt(self, index: int, turn: Rendered) -> Document:
        """Joins an answer to its own generation prompt, the only place where some templates write the system prompt."""
        prompt, (start, end) = self._rendered(index, True), self._span(index, turn, True)
        here, there = _last_shared_tag(turn, prompt, index)
        agreed = shared_length(turn.text[here:], prompt.text[there:])
        head = prompt.text[: there + agreed]
        if index not in turn.ranks or here + agreed > start:
            raise self._cannot_tell(index)
        shift = len(head) - here - agreed
        return Document(head + turn.text[here + agreed :], [(start + shift, end + shift)])

    def _span(self, index: int, whole: Rendered, tagged: bool) -> Span:
        """Finds an answer, from the end of its generation prompt to the end of its turn."""
        chat = self._tagged if tagged else self._plain
        prompt = self._prompt(chat, index)
        start = _end_in(whole, prompt, index)
        try:
            turn = self._rendered(index + 1, chat=chat)
        except BadRecord:  # A template may refuse a part of a conversation.
            raise self._cannot_tell(index) from None
        turn = replace(turn, text=turn.text.removesuffix(self._overhang))
        end = _end_in(whole, turn, index + 1)
        strays = any(start < place < end and tag.message != index for tag, place in whole.tags.items())
        missed = any(not start <= whole.tags[tag] <= end for tag in self._own[index] if tag in whole.tags)
        if strays or missed or not (tagged or whole.text.startswith(turn.text)):
            raise self._cannot_tell(index)
        return start, end

    def _prompt(self, chat: Chat, index: int) -> Rendered:
        if self._has_prompt and index:
            with suppress(BadRecord):
                return self._rendered(index, True, chat)
        # Otherwise the prompt is the text before a stand-in answer. A space there belongs to the answer's first word.
        probe = [*chat.messages[:index], {"role": "assistant", "content": STAND_IN}]
        return Rendered.of(self._render(replace(chat, messages=probe), False)[0].partition(STAND_IN)[0].rstrip(" "))

    def _rendered(self, end: int, prompt: bool = False, chat: Chat | None = None) -> Rendered:
        chat = chat or self._tagged
        return Rendered.of(self._render(replace(chat, messages=chat.messages[:end]), prompt)[0])

    def _left_out(self, tag: Tag) -> BadRecord:
        role, way_out = self._plain.messages[tag.message]["role"], "Remove such records"
        if tag.part == "reasoning":
            return BadRecord(
                "the chat template drops its reasoning, even from a last answer. Set data.chat.template to one that "
                "writes it, such as `plain`, or data.chat.reasoning=as_rendered to learn the answers without it"
            )
        if tag.part == "text":
            fault = f"leaves out message {tag.message + 1}, of the role {role}"
            way_out = way_out if role == "assistant" else "Move its text into the user's turn"
        else:
            fault = "leaves its tool calls out, or some of them, so the model would not learn them"
        return BadRecord(
            f"the chat template {fault}. {way_out}, or set data.chat.template to one that writes it, such as `plain`"
        )

    def _cannot_tell(self, index: int) -> BadRecord:
        return BadRecord(
            f"where the chat template writes message {index + 1} cannot be told. "
            "Set data.chat.template to one that marks the answers with {% generation %}"
        )


def refuse_tags(record: object) -> None:
    if found := re.search(r"zqx-?\d+[a-z]{4,9}\d*xqz", repr(record)):
        raise BadRecord(f"it holds {found[0]!r:.40}, which Ithaca uses to follow text through a template. Remove that")


def shared_length(one: Any, other: Any) -> int:
    """Returns the length of the longest common prefix."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _last_shared_tag(whole: Rendered, part: Rendered, messages: int) -> tuple[int, int]:
    """Finds the last tag of the first `messages` that both texts have, and returns its offset in each."""
    tag = next((tag for tag in reversed(part.tags) if tag in whole.tags and 0 <= tag.message < messages), None)
    return (whole.tags[tag], part.tags[tag]) if tag else (0, 0)


def _end_in(whole: Rendered, part: Rendered, messages: int) -> int:
    """Returns the offset in `whole` at which its first `messages` end, or at which it departs from `part`."""
    here, there = _last_shared_tag(whole, part, messages)
    rest = part.text[there:]
    agreed = rest[: shared_length(rest, whole.text[here : here + len(rest)])]
    return here + len(agreed if agreed == rest else _HALF_A_MARKER.sub("", agreed))


def _tagged(chat: Chat, with_reasoning: bool) -> Chat:
    messages = [_tagged_message(message, index, with_reasoning) for index, message in enumerate(chat.messages)]
    tools = chat.tools
    if tools and isinstance(first := tools[0], dict):
        tool = first.get("function", first)
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            tool = tool | {"name": f"{tool['name']}{TOOLS}"}
            tools = [first | {"function": tool} if "function" in first else tool, *tools[1:]]
    return replace(chat, messages=messages, tools=tools)


def _tagged_message(message: Message, index: int, with_reasoning: bool) -> Message:
    def tag(text: str, part: str) -> str:
        wanted = with_reasoning or part != "reasoning"
        return _FIRST_LETTER.sub(rf"\g<0>{Tag(index, part)}", text, count=1) if wanted else text

    if message["role"] != "assistant":
        return message | {"content": tag(message["content"], "text")}
    thoughts, close, text = message["content"].rpartition("</think>")
    before, opening, thoughts = thoughts.rpartition("<think>")
    tagged = {key: tag(message[key], "reasoning") for key in REASONING if isinstance(message.get(key), str)}
    tagged["content"] = before + opening + tag(thoughts, "reasoning") + close + tag(text, "text")
    calls = [
        call | {"function": call["function"] | {"name": f"{call['function'].get('name')}{Tag(index, f'call{number}')}"}}
        for number, call in enumerate(message.get("tool_calls", []))
    ]
    return message | tagged | ({"tool_calls": calls} if calls else {})
