import json

import pytest

from ithaca.models import hub


@pytest.fixture(autouse=True)
def empty_folder_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_cached", lambda repo, patterns: pytest.fail(f"the hub was asked for {repo}"))


@pytest.fixture
def write(tmp_path):
    def write(text, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.fixture
def hf_folder(write):
    def hf_folder(**fields):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = {"model_type": "qwen2", "vocab_size": 300, "num_key_value_heads": 2} | sizes | fields
        return write(json.dumps(config), "hf/config.json").parent

    return hf_folder
