"""The manual's examples of plugins, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

from ithaca.engine.config.load import load_config
from tests.engine.test_verify import rank_verify
from tests.ranks import run_ranks

DOCS = Path(__file__).parents[2] / "docs"
IMPORTS = """
from pydantic import PositiveInt
from ithaca.engine import Optimizer, Schedule
from ithaca.models import LossTerm, SublayerKeys
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_added_model_has_transformers_loss(tmp_path):
    family, check, _ = examples("adding-a-model.md")
    (tmp_path / "arcee.py").write_text(family)
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def verify_the_examples():
    exec("\n".join([examples("adding-a-model.md")[0], IMPORTS, *examples("plugins.md")]), {"__name__": __name__})
    keys = ["model.sublayers={type: squared_relu, width: 24, layers: [0]}", "loss.focal=true", "optimizer.name=lion"]
    keys += ["optimizer.schedule=inverse_sqrt", "model.hidden_size=32", "data.seq_len=32", "parallel.tp=2"]
    return rank_verify(load_config("tiny", [*keys, "train.dtype=fp32", "train.device=cpu"]))


def test_the_other_examples_are_verified():
    said = run_ranks(2, verify_the_examples)[0]
    assert "lion against one rank" in said and "all 20 gradients agree" in said
