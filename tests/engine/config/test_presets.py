import math
from pathlib import Path

import pytest

from ithaca.engine.config.keys import Accepts, all_keys
from ithaca.engine.config.load import load_config, preset_names
from ithaca.engine.config.reference import MARKER, reference
from ithaca.models.architecture import Architecture

PAGE = (Path(__file__).parents[3] / "docs" / "config.md").read_text("utf-8")
PUBLISHED_PARAMETERS = {
    "smollm2-135m": 134_515_008,
    "llama3.2-1b": 1_235_814_400,
    "qwen3-4b": 4_022_468_096,
    "mistral-7b": 7_241_732_096,
    "qwen2.5-7b": 7_615_616_512,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "qwen2.5-72b": 72_706_203_648,
}


@pytest.mark.parametrize(("name", "count"), PUBLISHED_PARAMETERS.items())
def test_a_preset_has_its_published_size(name, count):
    model = load_config(name, ["model.init=pretrained"]).model
    assert sum(map(math.prod, model.parameter_shapes().values())) == count
    assert f"| `{name}` | {count:,} | `{model.hf}` |" in PAGE


def test_every_preset_loads_and_is_documented():
    assert set(preset_names()) >= {"tiny", *PUBLISHED_PARAMETERS}
    for name in preset_names():
        assert load_config(name).run.dir == f"runs/{name}"
        assert f"`{name}`" in PAGE


def test_stored_configs_still_spell_the_whole_architecture_out():
    # A config with every one of these needs no `config.json`. When a key is added, keep that true of stored ones.
    assert len(Architecture.model_fields) == 22


def test_the_key_reference_is_current_and_complete():
    assert PAGE[PAGE.index(MARKER) :] == reference(), "run: python -m ithaca.engine.config.reference docs/config.md"
    assert [key for key, info in all_keys() if not (info.description or Accepts.of(info.annotation).section)] == []
