"""A new run on conversations looks at the weights that it starts from."""

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.training.resume import Start
from ithaca.engine.weights.source import ResumeSource
from ithaca.parallel_state.errors import Refusal
from tests.tiny_hf import CHATML, make_model, make_tokenizer, write_records


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The model is a base model whose tokenizer has a chat template, like Qwen's."""
    monkeypatch.chdir(tmp_path)
    make_model("model"), make_tokenizer("model", template=CHATML)
    write_records("chats.jsonl", {"instruction": "2+2?", "output": "4"})
    write_records("plain.jsonl", {"prompt": "2+2?", "completion": "4"})
    (tmp_path / "a.yaml").write_text("model: {hf: model}\ndata: {train: [chats.jsonl], seq_len: 128}\n")
    return lambda *overrides: Start(ResumeSource(load_config("a.yaml", list(overrides)))).samples()


def test_random_weights_must_be_asked_for(start):
    with pytest.raises(Refusal, match=r"set model.init=pretrained.*set model.init=random"):
        start()
    start("model.init=pretrained"), start("model.init=random")


def test_adapters_on_a_base_that_does_not_know_the_end_of_a_turn(start):
    tuning = ["model.init=pretrained", "lora.rank=2"]
    with pytest.raises(Refusal, match=r"'<\|im_end\|>', at which model does not stop.*data.chat.template=model"):
        start(*tuning)
    others = "lora.rank=0", "model.eos_token_id=[256,258]", "data.train=plain.jsonl"
    for other in *others, "data.chat.template=plain", "data.chat.template=model":
        assert "does not stop" not in " ".join(start(*tuning, other).describe(1))
