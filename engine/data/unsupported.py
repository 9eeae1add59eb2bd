"""Knows the fields that hold what Ithaca cannot learn from: preferences, images and sound."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from .records import Broken, Scan

INSPECTED_RECORDS = 100
PREFERENCES = ("chosen", "rejected", "completions", "preferred_output", "non_preferred_output", "better_response_id")
PREFERENCES += ("chosen_response", "rejected_response", "chosen_messages", "rejected_messages")
PREFERENCES += ("response_k", "response_b", "conversation_b")  # Each is the second of a pair.
MEDIA = [kind + end for kind in ("image", "video", "audio") for end in ("", "s", "_url", "_urls", "_path", "_paths")]
NO_PREFERENCES = "Ithaca does not train on preferences or rewards"
NO_MEDIA = "Ithaca trains on text alone"


def preferences_in(record: dict[str, Any]) -> Broken | None:
    if names := _listed(record, PREFERENCES):
        return Broken(f"it has {names}, but {NO_PREFERENCES}", "To tune on the good answers, write those as `messages`")
    return None


def media_in(record: dict[str, Any], subject: str = "it") -> Broken | None:
    if names := _listed(record, MEDIA):
        return Broken(f"{subject} has {names}, but {NO_MEDIA}", "Use data that needs no image or sound")
    return None


def first_records(found: Scan) -> Iterator[dict[str, Any]]:
    """Yields the readable records by which a source is judged."""
    return islice((record for _, record in found if not isinstance(record, Broken)), INSPECTED_RECORDS)


def unlearned_fields(source: str, found: Scan, learned: str) -> list[str]:
    """Warns of a source that has such fields beside what is `learned`. They may be mere notes, so it is not refused."""
    for record in first_records(found):
        if fault := preferences_in(record) or media_in(record):
            return [f"warning: {source}: {fault.fault}. Only {learned} is learned."]
    return []


def _listed(record: dict[str, Any], names: Collection[str]) -> str:
    """A mere `chosen: true` holds no answer."""
    return " and ".join(f"`{name}`" for name in names if record.get(name) and record[name] is not True)
