import math
from pathlib import Path

import pytest
import yaml

from ithaca.engine.config.keys import Accepts, all_keys
from ithaca.engine.config.load import load_config
from ithaca.engine.config.presets import preset_names
from ithaca.engine.config.reference import MARKER, reference
from ithaca.models.architecture import spells_out

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "config.md").read_text("utf-8")
PUBLISHED_PARAMETERS = {
    "smollm2-135m": 134_515_008,
    "gemma3-1b": 999_885_952,
    "olmo2-1b": 1_484_916_736,
    "smollm3-3b": 3_075_098_624,
    "olmo3-7b": 7_298_011_136,
    "llama3.2-1b": 1_235_814_400,
    "qwen3-4b": 4_022_468_096,
    "mistral-7b": 7_241_732_096,
    "qwen2.5-7b": 7_615_616_512,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "qwen2.5-72b": 72_706_203_648,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3.5-9b": 8_953_803_264,
    "gpt-oss-20b": 20_914_757_184,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "gpt-oss-120b": 116_829_156_672,
    "deepseek-v3": 671_026_419_200,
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


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_a_preset_spells_its_whole_architecture_out(name):
    """Then it needs no `config.json`. The older presets have the keys that stored configs have, so keep them so."""
    assert spells_out(yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())["model"])


def test_the_key_reference_is_current_and_complete():
    assert PAGE[PAGE.index(MARKER) :] == reference(), "run: python -m ithaca.engine.config.reference docs/config.md"
    assert [key for key, info in all_keys() if not (info.description or Accepts.of(info.annotation).section)] == []
