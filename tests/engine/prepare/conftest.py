import json
import random
import signal
import sys
from pathlib import Path

import pytest
import tokenizers

from ithaca.tools import cli

WORDS = [
    "the",
    "wine-dark",
    "sea,",
    "Odysseus's",
    "1234567",
    "ships:\n\n",
    "Ἰθάκη",
    "漢字。",
    "🚢",
    "é",
    "a\u2028b",
    "<s>",
    "\t",
    "...",
    "",
    "rosy",
    "dawn",
]
_random = random.Random(0)
TEXTS = [" ".join(_random.choices(WORDS, k=_random.choice([1, 5, 30, 200]))) + "." for _ in range(150)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def trained(folder, size=400, style="bytes"):
    """As GPT-2 and Llama 3, or as Llama 2: no split into words, and a space put before the text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "bytes":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(TEXTS[:40], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return tokenizer


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("ithaca.engine.data.text.BATCH", 2000)
    Path("a.jsonl").write_bytes(jsonl(TEXTS))
    return trained("tok")


@pytest.fixture
def prepare(tokenizer, monkeypatch, capsys):
    def prepare(*arguments, exit_code=0):
        defaults = ["--tokenizer=tok", "--output=out/c", "--workers=1"]
        monkeypatch.setattr(sys, "argv", ["ithaca", "prepare", *defaults, *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        assert stop.value.code == exit_code, output.err
        return output

    handler = signal.getsignal(signal.SIGTERM)
    yield prepare
    signal.signal(signal.SIGTERM, handler)
