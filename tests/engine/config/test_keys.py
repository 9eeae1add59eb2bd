"""The annotations that a plugin's keys may have."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import create_model

from ithaca.engine.config.layers import _parse_override
from ithaca.engine.config.numbers import Count, Length
from ithaca.engine.config.values import typed_section
from ithaca.engine.config.yaml_reader import read_yaml
from ithaca.models.settings import Settings
from ithaca.parallel_state.errors import Refusal


class Mode(Enum):
    FAST = "Fast"
    TWO = 2


class Inner(Settings):
    name: str = ""
    scale: float = 1


def read(annotation, text):
    """Gives the key's value from a file, and from an override."""
    section = create_model("Section", __base__=Settings, key=(annotation, ...))
    for values in read_yaml(f"key: {text}", "a.yaml"), _parse_override(f"key={text}", "override"):
        yield section.model_validate(typed_section(values, section, "", "a.yaml")).key


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Path, "2024", Path("2024")),
        (Path | None, "~/1e3", Path.home() / "1e3"),
        (list[Path], "010", [Path("010")]),
        (Mode, "FAST", Mode.FAST),
        (Mode, "2", Mode.TWO),
        (Literal["AdamW", "gpu"], "adamw", "AdamW"),
        (Literal["AdamW", "gpu"], "gpu", "gpu"),
        (dict[str, float], "{a: 1e-3, 010: 2}", {"a": 0.001, "010": 2.0}),
        (dict[Count, Length], "{0: 1M, 100B: 4M}", {0: 2**20, 10**11: 2**22}),
        (dict[str, list[int]] | None, "{a: [1e3]}", {"a": [1000]}),
        (dict[str, Inner], "{a: {name: 1, scale: 2}}", {"a": Inner(name="1", scale=2)}),
        (tuple[str, int, bool], "[010, 1e3, no]", ("010", 1000, False)),
        (tuple[int, ...], "[1, 1e1, 1e2]", (1, 10, 100)),
        (set[int], "[1e1, 10]", {10}),
        (frozenset[str], "010", frozenset({"010"})),
        (Sequence[float], "3e-4", [3e-4]),
        (list[Inner], "[{name: no}]", [Inner(name="no")]),
        (int | str, "5", 5),
        (int | str, "'5'", "5"),
        (int | str, "1.5", "1.5"),
        (Any, "3e-4", 3e-4),
        (Any, "{a: [1, 1.0, True, no, '1', null]}", {"a": [1, 1.0, True, "no", "1", None]}),
        (dict, "{a: 1}", {"a": 1}),
    ],
)
def test_an_ordinary_annotation_works(annotation, text, expected):
    for value in read(annotation, text):
        assert repr(value) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "text", "words"),
    [
        (Path, "s3://bucket/a", "key takes a local path"),
        (dict[str, float], "1", "takes `NAME: value` pairs"),
        (list[Inner], "[{nmae: a}]", "did you mean key.name?"),
    ],
)
def test_a_wrong_value_is_refused(annotation, text, words):
    with pytest.raises(Refusal, match=words):
        list(read(annotation, text))
