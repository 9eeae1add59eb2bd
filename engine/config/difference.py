"""What changed between two configs."""

from typing import Any


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """`(dotted key, old value, new value)` for two `model_dump(mode="json")`s.

    A list is one value, and so is a section that is null on one side. A key that one side lacks is null there.
    """
    found = []
    for name in new | old:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [(f"{name}.{key}", *values) for key, *values in differences(before, after)]
        elif before != after:
            found.append((name, before, after))
    return found
