"""`ithaca generate` as users run it, against Transformers on the same model or on a run's export."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.export.export import export
from ithaca.parallel_state import Refusal
from ithaca.tools import generate as verb
from tests import tiny_hf
from tests.engine.runs import rank_train
from tests.ranks import run_ranks

COMMAND = [sys.executable, "-m", "ithaca.tools", "generate"]
ON_CPU = ["train.device=cpu", "train.dtype=fp32"]
LESSONS = {"Where is home?": "Ithaca.", "Who waits?": "Penelope waits."}


def generate(*arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments), *ON_CPU], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout, done.stderr


def by_transformers(name, prompt, max_tokens):
    """A list of messages goes through the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    is_chat = isinstance(prompt, list)
    ids = (
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True) if is_chat else tokenizer(prompt)
    ).input_ids
    new = tiny_hf.load_model(name).generate(torch.tensor([ids]), max_new_tokens=max_tokens, do_sample=False)
    return new[0, len(ids) :].tolist(), tokenizer.decode(new[0, len(ids) :], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [False, True])
def test_smollm2_at_sp3_writes_what_transformers_writes(tmp_path, is_chat):
    name = "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * is_chat
    text = "What is the capital of France?" if is_chat else json.__doc__[:1200]
    try:
        ids, expected = by_transformers(name, [{"role": "user", "content": text}] if is_chat else text, 32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    (tmp_path / "prompt.txt").write_text(text + "\n")
    options = "--max-tokens", 32, "--json", "--nproc", 3, "parallel.sp=3", *["--chat"] * is_chat
    answer, notes = generate(name, "--prompt-file", tmp_path / "prompt.txt", *options)
    assert (answer["token_ids"], answer["text"]) == (ids, expected) and "Layout: sp3" in notes
    assert answer["finish_reason"] == ("stop" if is_chat else "length") and ("Paris" in expected) == is_chat


def trained(folder, records, *overrides):
    tiny_hf.write_records(folder / "data.jsonl", *records * 8)
    keys = f"data.train={folder}/data.jsonl run.dir={folder}/run data.seq_len=96 train.steps=80 train.global_batch=2"
    run_ranks(1, rank_train, load_config("tiny", [*keys.split(), *ON_CPU, *overrides]))
    return folder / "run"


@pytest.mark.slow
def test_adapters_answer_in_the_template_that_they_were_tuned_with(tmp_path):
    tiny_hf.make_model(tmp_path / "base", hidden_size=64, num_hidden_layers=2, initializer_range=0.1)
    tiny_hf.make_tokenizer(tmp_path / "base")
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in LESSONS.items()]
    keys = f"model.hf={tmp_path}/base model.init=pretrained data.tokenizer=null data.chat.template=plain lora.rank=16"
    run = trained(tmp_path, [{"messages": each} for each in turns], *keys.split(), "optimizer.lr=1e-2")
    export(run, tmp_path / "out", "hf", "fp32", print)
    for ranks, (question, answer) in zip((1, 4), turns, strict=True):
        result, notes = generate(run, "--prompt", question["content"], "--json", "--nproc", ranks)
        assert (result["token_ids"], result["text"]) == by_transformers(tmp_path / "out", [question], 128)
        assert result["text"] == answer["content"] and "a chat turn" in notes


@pytest.mark.slow
def test_a_run_on_plain_completions_is_not_asked_in_a_template(tmp_path):
    records = [{"prompt": prompt, "completion": f" {completion}"} for prompt, completion in LESSONS.items()]
    text, notes = generate(trained(tmp_path, records), "--prompt", "Who waits?")
    assert text == " Penelope waits.\n" and "plain text" in notes and "ended its answer" in notes


@pytest.mark.slow
def test_an_answer_streams_as_text_and_ends_when_its_reader_does(tmp_path):
    tiny_hf.make_model(tmp_path, eos_token_id=None, max_position_embeddings=4)
    tiny_hf.make_tokenizer(tmp_path, eos=None)
    options = "--prompt", "Sing, Muse", "--max-tokens", "1000000", "--temperature", "9", *ON_CPU
    with subprocess.Popen([*COMMAND, tmp_path, *options], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = b""
        while len(first) < 600:
            first += os.read(process.stdout.fileno(), 100) or pytest.fail(process.stderr.read().decode())
        process.stdout.close()
        notes = process.stderr.read().decode()
    assert re.search(rb"\\x1[0-9a-f]", first) and not re.search(rb"[\x10-\x1f]", first)
    assert "the prompt has 10 tokens, and the model knows up to 4" in notes
    assert process.returncode == 0 and "error" not in notes.lower()


@pytest.mark.slow
def test_a_prompt_may_be_piped_in_and_ctrl_c_keeps_what_was_written(tmp_path):
    tiny_hf.make_model(tmp_path, eos_token_id=None, max_position_embeddings=12)
    tiny_hf.make_tokenizer(tmp_path, eos=None)
    command, pipes = (
        [*COMMAND, tmp_path, "--prompt-file", "-", "--json", *ON_CPU],
        {"capture_output": True, "text": True},
    )
    whole = subprocess.run([*command, "--max-tokens", "4"], input="Sing, Muse\n", **pipes)
    assert "goes on past the 12 tokens" in whole.stderr and json.loads(whole.stdout)["prompt_tokens"] == 10
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--max-tokens", "1000000"], text=True, **pipes) as process:
        process.stdin.write("Sing, Muse")
        process.stdin.close()
        next(line for line in process.stderr if line.startswith("Weights:"))
        [rank] = psutil.Process(process.pid).children()
        start = rank.cpu_times().user
        while rank.cpu_times().user < start + 4:  # That is many times what the first token takes.
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        cut = json.loads(process.stdout.read())
        assert "stopped before the answer's end" in process.stderr.read() and process.wait() == 1
    assert (cut["finish_reason"], cut["token_ids"][0]) == ("interrupted", json.loads(whole.stdout)["token_ids"][0])


@pytest.mark.parametrize(
    ("overrides", "ranks", "layout"),
    [
        ([], 4, "tp4"),
        ([], 8, "tp4 × sp2"),
        ([], 3, "sp3"),
        (["parallel.tp=2"], 16, "tp2 × ring8"),
        (["parallel.sp=2"], 16, "tp4 × sp2 × ring2"),
        (["parallel.sp=2", "parallel.ring=1", "parallel.tp=1"], 4, "sp2 × dp2"),
    ],
)
def test_ranks_that_would_idle_share_the_prompt(monkeypatch, overrides, ranks, layout):
    launched = []
    monkeypatch.setattr(verb, "launch", lambda main, config, *rest, **more: launched.append(config))
    verb.generate("tiny", overrides, ranks, None)
    assert str(launched[0].parallel.layout(ranks)) == layout


def test_a_config_need_not_have_the_ranks_that_it_trains_on(monkeypatch):
    launched = []
    monkeypatch.setattr(verb, "launch", lambda main, config, *rest, **more: launched.append(config))
    verb.generate("qwen3-4b-128k", [], 2, None)
    assert str(launched[0].parallel.layout(2)) == "tp2"
    with pytest.raises(Refusal, match="needs a multiple of 3 ranks"):
        verb.generate("tiny", ["parallel.sp=3"], 2, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("adapters", "holds PEFT adapters"),
        ("model/model.safetensors", "Name its folder, model"),
        ("runs", "Name one, such as runs/sailor"),
        ("runs/sailr", "Did you mean runs/sailor"),
        ("tiny wind blew", "put all of that in quotes"),
        ("tiny top_p=0.9", "as the option --top-p"),
    ],
)
def test_a_near_miss_is_told_what_was_meant(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    for name in (
        "adapters/adapter_config.json",
        "model/config.json",
        "model/model.safetensors",
        "runs/sailor/config.yaml",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    source, *overrides = arguments.split()
    with pytest.raises(Refusal, match=words):
        verb.generate(source, overrides, None, None)
