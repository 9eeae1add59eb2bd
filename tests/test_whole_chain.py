"""From raw text to generation in Transformers, by the `ithaca` command, one base config and its defaults."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

from tests.tiny_hf import BOS, CHATML, END_OF_TEXT, END_OF_TURN, load_model, loss_of, make_tokenizer, write_records

TEXT = "The ferry leaves at nine.\n<|im_start|>user, assistant<|im_end|> When? It is back before the tide turns."
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "It leaves at nine."}]
# One sample holds all of the data, so a step's loss and a validation's are of the same tokens.
BASE = """\
model: {vocab_size: 272, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4,
        max_position_embeddings: 128}
data: {train: corpus, valid: corpus, seq_len: 128, pack: true}
train: {steps: 60, global_batch: 1, dtype: fp32, device: cpu}
optimizer: {lr: 5e-3, warmup_steps: 5}
"""
EXTENSION = {"rope_type": "linear", "factor": 2.0}


def ithaca(*words):
    done = subprocess.run([sys.executable, "-m", "ithaca.tools", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train(run, *keys):
    """The loss before the first update, and the last row of the metrics."""
    ithaca("train", "base.yaml", f"run.dir={run}", *keys)
    first, *_, last = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return approx(first["loss"], abs=1e-5), last


def generated(model, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=150)[0, len(ids) :].tolist()


@pytest.mark.slow
def test_each_link_starts_where_the_last_ended_and_the_model_stops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Like Llama's, this tokenizer adds a BOS. Like Qwen3's, its EOS is the end of a turn.
    document = [*make_tokenizer("tokenizer", "<|im_end|>", adds_bos=True, template=CHATML)(TEXT).input_ids, END_OF_TEXT]
    write_records("text.jsonl", {"text": TEXT})
    write_records("chats.jsonl", {"messages": CHAT})
    Path("base.yaml").write_text(BASE)
    ithaca("prepare", "text.jsonl", "--tokenizer", "tokenizer", "--output", "corpus")
    Path("tokenizer").rename("out-of-reach")  # from here on, only what travels with the data and the weights is used

    _, pretrained = train("base")
    ithaca("export", "base", "base-hf")
    assert document[0] == BOS
    assert loss_of(load_model("base-hf"), document) == approx(pretrained["valid_loss"], abs=1e-5)

    # An extension changes the loss, by just as much as it does in Transformers.
    start, extended = train("long", "model.init=base", "data.seq_len=256", f"model.rope_scaling={EXTENSION}")
    rope = EXTENSION | {"rope_theta": 1e4}
    stretched = transformers.AutoModelForCausalLM.from_pretrained("base-hf", rope_parameters=rope)
    assert start == loss_of(stretched, document) != approx(pretrained["valid_loss"], abs=1e-2)

    cool_down = ["optimizer.schedule=linear", "optimizer.warmup_steps=0", "optimizer.lr=5e-4", "train.steps=10"]
    start, cooled = train("cool", "model.init=long", *cool_down, "data.valid=[corpus, chats.jsonl]")
    assert start == extended["valid_loss"]
    ithaca("export", "cool", "cool-hf")
    assert generated(load_model("cool-hf"), document[:-20]) == document[-20:]

    chats = ["data.train=chats.jsonl", "data.valid=chats.jsonl"]
    start, tuned = train("tuned", "model.init=cool", "lora.rank=8", *chats)
    assert start == cooled["valid_loss/chats.jsonl"]

    ithaca("eval", "base.yaml", *chats, "eval.weights=tuned", "eval.tasks=loss", "eval.dir=results")
    assert json.loads(Path("results/results.json").read_text())["loss"] == approx(tuned["valid_loss"], abs=1e-5)

    ithaca("export", "tuned", "tuned-hf")
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned-hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned-hf")
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(CHAT)["input_ids"]
    learned = [i >= len(prompt) for i in range(len(whole))]
    assert loss_of(model, whole, learned) == approx(tuned["valid_loss"], abs=1e-5)
    answer = generated(model, prompt)
    assert (tokenizer.decode(answer[:-1]), answer[-1]) == (CHAT[1]["content"], END_OF_TURN)
    assert tokenizer(TEXT).input_ids == document[:-1]
    assert model.config.max_position_embeddings >= 256
