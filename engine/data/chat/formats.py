"""Reads the four usual formats of a conversation into one."""

import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

FORMATS = "`messages`, `conversations` (ShareGPT), `prompt` and `completion`, or `instruction` and `output` (Alpaca)"
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}


class BadRecord(Exception):
    """Says what is wrong with a record, and the way out. The reader adds its file and line."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """These are the indices of the messages to learn."""
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


@dataclass(frozen=True)
class Completion:
    """This is plain text, which goes through no template."""

    prompt: str
    completion: str


def is_conversation(record: dict[str, Any]) -> bool:
    fields = record.keys()
    return any(
        needed <= fields
        for needed in ({"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"})
    )


def parse(record: dict[str, Any]) -> Chat | Completion | None:
    """Returns None for a record with no answer. Runs of format 1 rely on this, so `fields.py` adds what is new."""
    given = {field: value for field, value in record.items() if value is not None}  # Parquet fills gaps with null.
    unlearned = 0
    if field := next((field for field in ("messages", "conversations") if field in given), None):
        messages = _messages(given[field], field)
    elif "instruction" in given:
        messages = _alpaca(given)
    elif "prompt" in given:
        prompt, completion = given["prompt"], given.get("completion", "")
        if isinstance(prompt, str) and isinstance(completion, str):
            if given.get("system"):
                raise BadRecord("a plain `prompt` has no place for `system`. Write it as a list of messages")
            return Completion(prompt, completion) if completion.strip() else None
        messages = _turns(prompt, "prompt", "user")
        unlearned = len(messages)
        messages += _turns(completion, "completion", "assistant")
    elif is_conversation(record):
        return None
    else:
        raise BadRecord(f"its fields are {', '.join(list(record)[:12]) or 'none'}. A conversation has {FORMATS}")

    if (system := _text(given.get("system"), "system")) and not any(m["role"] == "system" for m in messages):
        messages, unlearned = [{"role": "system", "content": system}, *messages], unlearned + 1
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= unlearned and message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not any(messages[index]["content"].strip() or messages[index].get("tool_calls") for index in answers):
        return None
    tools = decoded(given.get("tools") or [], list, "tools") or None
    variables = decoded(given.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    return Chat(messages, answers, tools, {name: value for name, value in variables.items() if value is not None})


def _alpaca(given: dict[str, Any]) -> list[Message]:
    question = "\n\n".join(filter(None, (_text(given.get(field), field) for field in ("instruction", "input"))))
    pairs = [*decoded(given.get("history") or [], list, "history"), [question, _text(given.get("output"), "output")]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("`history` must be a list of [question, answer] pairs")
    return [
        {"role": role, "content": _text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turns(value: Any, field: str, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, field)


def _messages(value: Any, field: str) -> list[Message]:
    return [_message(entry, f"{field}[{index}]") for index, entry in enumerate(decoded(value, list, field))]


def _message(entry: Any, where: str) -> Message:
    if not isinstance(entry, dict):
        raise BadRecord(f"`{where}` is {entry!r:.60}. Write a message as an object with `role` and `content`")
    message = {key: value for key, value in entry.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise BadRecord(f"`{where}` has the role {speaker!r:.60}. Set `role` to system, user, assistant or tool")
    if not entry.keys() & {"content", "value", "tool_calls"}:
        raise BadRecord(f"`{where}` has only {', '.join(list(entry)[:12])}. Put its text in `content`")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"`{where}` has the weight {message['weight']!r:.60}. Give 1 to learn an answer, or 0 not to")
    content = _text(message.pop("content", None) or message.pop("value", None), where)
    calls = message.pop("tool_calls", None)
    if speaker == "function_call":
        calls, content = decoded(content, list | dict, where), ""
    if calls:
        calls = decoded(calls, list | dict, f"{where}.tool_calls")
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ROLES[speaker], "content": content, **message}


def _call(call: Any, where: str) -> dict[str, Any]:
    """Templates expect a call's arguments as an object, where OpenAI's format has a string of JSON."""
    call = decoded(call, dict, f"{where}.tool_calls")
    call = {"type": "function", **(call if "function" in call else {"function": call})}
    function = decoded(call["function"], dict, f"{where}.tool_calls")
    arguments = decoded(function.get("arguments") or {}, dict, f"{where}.tool_calls.arguments")
    return call | {"function": function | {"arguments": arguments}}


def _text(value: Any, where: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise BadRecord(f"`{where}` holds {value!r:.60}, which is not text. Write it as a string")


def decoded(value: Any, kind: Any, where: str) -> Any:
    """Returns a list or an object, which tables often keep as a string of JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        raise BadRecord(f"`{where}` is {value!r:.60}. Write it as a JSON {'list' if kind is list else 'object'}")
    return found
