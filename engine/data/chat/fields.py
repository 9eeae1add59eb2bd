"""Translates for `parse` the fields with which other trainers change a record's meaning, or refuses them by name."""

import json
from typing import Any

from ..records import from_table
from ..unsupported import NO_MEDIA, NO_PREFERENCES, media_in, preferences_in
from .formats import ROLES, BadRecord, Chat, Completion, Message, decoded, parse

# With these, OpenAI, axolotl, ms-swift and others say whether to learn a message. On a record, they cover all answers.
SWITCHES = ("weight", "loss", "train", "training", "trainable", "loss_weight", "loss_scale", "loss_mask")
SWITCHES += ("step_loss_mask", "sample_weight")
PARTIAL_MASKS = ("train_detail", "train_details", "training_detail", "train_on_inputs", "completion_mask")
LISTS = ("messages", "conversations")
TEXT_PARTS = ("text", "input_text", "output_text")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def parse_record(record: dict[str, Any], is_table: bool) -> Chat | Completion | None:
    """Reads a record of any format. Returns None if it has no answer to learn."""
    try:
        fields = from_table(record) if is_table else record
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"a value of Parquet's JSON type is not JSON ({error}). Mend or remove the record") from None
    given = {field: value for field, value in fields.items() if value is not None}
    _refuse_other_objectives(given)
    _refuse_unsupported(given, "")
    is_measured = isinstance(given.get("loss"), float) and _truth(given["loss"]) is None  # It is a filter's score.
    learned = all(_switches(given | {"loss": None} if is_measured else given, "").values())
    lists = [field for field in LISTS if field in given][:1]
    for field in lists or [field for field in ("prompt", "completion") if isinstance(given.get(field), list)]:
        entries = enumerate(decoded(given[field], list, field))
        given[field] = [_message(entry, f"{field}[{index}]") for index, entry in entries]
    if functions := given.get("functions"):
        tools = [{"type": "function", "function": function} for function in decoded(functions, list, "functions")]
        given["tools"] = [*decoded(given.get("tools") or [], list, "tools"), *tools]
    given["chat_template_kwargs"] = _variables(given)

    chat = parse(dict.fromkeys(record) | given)
    if chat:
        _refuse_unread(given, chat)
    if isinstance(chat, Chat):
        _refuse_what_is_not_json(chat)
    return chat if learned else None


def _truth(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def _switches(fields: dict[str, Any], where: str) -> dict[str, bool]:
    switches = {}
    for name in (*SWITCHES, "masked"):
        if fields.get(name) not in (None, ""):
            if (truth := _truth(fields[name])) is None:
                raise BadRecord(
                    f"{f'`{where}`' if where else 'it'} has the {name} {fields[name]!r:.60}, but all learned tokens "
                    f"weigh the same. Set `{name}` to 1 or 0, or remove it"
                )
            switches[name] = truth != (name == "masked")  # In torchtune, `masked` says the opposite.
    return switches


def _refuse_other_objectives(given: dict[str, Any]) -> None:
    """Preference, KTO and stepwise records hold answers that the model must not learn."""
    for name in ("label", "kto_tag", "labels", "chosen"):
        values = given[name] if isinstance(given.get(name), list) else [given.get(name)]
        if any(_truth(value) is False or value in (-1, -100) for value in values):
            raise BadRecord(
                f"its `{name}` is {given[name]!r:.60}, which marks an answer as bad. {NO_PREFERENCES}, as KTO does, "
                "and tuning would teach it. Remove such records, or rename the field if it means something else"
            )
    is_chosen = given.get("chosen") in (True, given.get("messages", True))  # UltraFeedback's SFT split is like this.
    if not is_chosen and (found := preferences_in(given)):
        raise BadRecord(". ".join(found))


def _refuse_unsupported(fields: dict[str, Any], where: str) -> None:
    subject = f"`{where}`" if where else "it"
    if found := media_in(fields, subject):
        raise BadRecord(". ".join(found))
    for name in filter(fields.get, PARTIAL_MASKS):
        raise BadRecord(f"{subject} has `{name}`, but an answer is learned whole or not at all. Remove the field")


def _message(entry: Any, where: str) -> Any:
    if not isinstance(entry, dict):
        return entry  # `parse` refuses it.
    message: Message = dict(entry)
    _refuse_unsupported(message, where)
    switches = _switches(message, where)
    if (label := _truth(message.get("label"))) is False:
        switches["label"] = label
    speaker = str(message.get("role") or message.get("from")).strip().lower()
    # Tables often give every turn a `weight` or a `loss`, which other trainers read only on an answer.
    asked = [name for name, on in switches.items() if on and name not in ("weight", "loss")]
    if asked and ROLES.get(speaker, "assistant") != "assistant":
        raise BadRecord(f"`{where}` asks with `{asked[0]}` to be learned, but only answers are. Remove the field")
    if switches or "weight" in message:
        message["weight"] = int(all(switches.values()))
    for part in parts if isinstance(parts := message.get("content") or message.get("value"), list) else []:
        if isinstance(part, dict):
            _check_part(part, where)
    if call := message.pop("function_call", None):
        if message.get("tool_calls"):
            raise BadRecord(f"`{where}` has both `function_call` and `tool_calls`. Keep one")
        message["tool_calls"] = [call]
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    return message


def _check_part(part: dict[str, Any], where: str) -> None:
    if (kind := part.get("type") or "text") not in TEXT_PARTS:
        raise BadRecord(f"`{where}` has a part of the type {kind!r:.60}, but {NO_MEDIA}. Use data whose parts are text")
    _refuse_unsupported(part, where)
    if off := [name for name, on in _switches(part, where).items() if not on]:
        raise BadRecord(f"a part of `{where}` has `{off[0]}`, but an answer is learned whole. Remove the field")


def _variables(given: dict[str, Any]) -> dict[str, Any]:
    """Collects a record's template variables. The text `false` becomes a bool, or a template would take it as true."""
    variables = {name: given[name] for name in ("enable_thinking",) if name in given}
    if isinstance(documents := given.get("documents"), list) and all(isinstance(item, dict) for item in documents):
        variables["documents"] = documents or None
    variables |= decoded(given.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    words = {"true": True, "false": False}
    return {name: words.get(v.lower(), v) if isinstance(v, str) else v for name, v in variables.items()}


def _refuse_unread(given: dict[str, Any], chat: Chat | Completion) -> None:
    """Refuses a field of one format in a record of another, unless the conversation has its text anyway."""
    names = ["system", "system_prompt", "completion"]
    if given.keys() & LISTS:
        names += ["history"]
    else:
        names += ["context", *([] if "instruction" in given else ["history", "input"])]
    if isinstance(chat, Completion):
        names, texts = [*names, "tools"], [chat.prompt, chat.completion]
    else:
        texts = [message["content"] for message in chat.messages]
    for name in names:
        if any(not any(wanted in text for text in texts) for wanted in _texts(given.get(name))):
            raise BadRecord(
                f"a record of its format has no place for this `{name}`. Write the text into the conversation, "
                "or remove the field"
            )


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    if isinstance(value, dict):
        return _texts(value.get("content") or value.get("value") or value.get("function") or value.get("name"))
    return [value.strip()] if isinstance(value, str) and value.strip() not in ("", "[]") else []


def _refuse_what_is_not_json(chat: Chat) -> None:
    """Parquet has dates and decimals, which a template cannot write."""
    calls = [call for message in chat.messages for call in message.get("tool_calls", [])]
    if not all(isinstance(call["function"].get("name"), str) for call in calls):
        raise BadRecord("one of its `tool_calls` has no `name`. Give each the name of its function")
    try:
        json.dumps([calls, chat.tools])
    except TypeError as error:
        raise BadRecord(f"its `tools` or `tool_calls` are not JSON ({error}). Store them as strings of JSON") from None
