"""Benchmarks through lm-evaluation-harness, against the harness's own Transformers back end."""

import json
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
import yaml

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.evaluation.benchmarks import Benchmarks
from ithaca.engine.evaluation.likelihood import PackedRequests, _row_length, log_likelihoods
from ithaca.engine.evaluation.scorer import Scorer
from ithaca.engine.export.export import export
from ithaca.engine.job.job import Job
from ithaca.engine.job.team import Team
from ithaca.parallel_state import Refusal
from tests.engine.evaluation.harness_tasks import (
    MEAN,
    offline_variables,
    read_answers,
    with_transformers,
    write_task,
    write_tasks,
)
from tests.engine.evaluation.test_evaluate import rank_evaluate, results
from tests.engine.runs import rank_train
from tests.oracle import loud_weights, make_config, reference_model, start_trainer
from tests.ranks import run_ranks
from tests.tiny_hf import CHATML, make_model, make_tokenizer

SEQ_LEN = 160
CLOSE = {"rel": 1e-5, "abs": 1e-5}  # A log-likelihood is a sum of up to 600 losses in fp32.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    write_tasks(folder / "tasks")
    make_model(folder / "llama", num_hidden_layers=2, vocab_size=260)  # With PEFT, the harness cuts any further rows.
    make_tokenizer(folder / "llama", adds_bos=True, template=CHATML)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    make_model(folder / "experts", "qwen3_moe", num_hidden_layers=2, **experts)
    make_tokenizer(folder / "experts", eos="<|im_end|>", template=CHATML)
    return folder


@pytest.fixture(autouse=True)
def offline(folder, monkeypatch):
    for name, value in offline_variables(folder).items():
        monkeypatch.setenv(name, value)


def config_for(folder, out, model="llama", **sections):
    defaults = {
        "model": {"hf": str(folder / model), "init": "pretrained"},
        "data": {"seq_len": SEQ_LEN},
        "train": {"dtype": "fp32", "device": "cpu", "compile": False, "global_batch": 4},
        "eval": {"tasks": ["all_kinds"], "task_dir": str(folder / "tasks"), "dir": str(out)},
        "run": {"dir": str(out / "run")},
    }
    return config_from_dict({key: defaults.get(key, {}) | sections.get(key, {}) for key in defaults | sections})


def flat(value):
    return [each for inner in value for each in flat(inner)] if isinstance(value, list | tuple) else [value]


def assert_equal_to(reference, out):
    scores, answers = reference
    found = read_answers(out)
    assert found.keys() == answers.keys()
    for key, expected in answers.items():
        expected = [pytest.approx(each, **CLOSE) if isinstance(each, float) else each for each in flat(expected)]
        assert flat(found[key]) == expected, key
    expected = {
        (task, key.removesuffix(",none")): value
        for task, figures in scores.items()
        for key, value in figures.items()
        if key.endswith(",none") and "stderr" not in key and value != -1
    }
    rows = {(row["task"], row["metric"]): row["value"] for row in results(out)["benchmarks"]}
    # A perplexity is the exponential of what is compared above.
    logs = [{key: np.log(x) if "perpl" in key[1] else x for key, x in each.items()} for each in (rows, expected)]
    assert logs[0] == pytest.approx(logs[1], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "keys", "layouts"),
    [
        ("llama", {}, [{"tp": 2, "sp": 2}, {"ring": 2}]),
        ("llama", {"fewshot": 1, "limit": 4}, [{"pp": 2}]),
        ("experts", {"fewshot": 2, "chat": True}, [{"ep": 2, "sp": 2}]),
    ],
)
def test_scores_and_answers_equal_those_of_the_harnesss_transformers_back_end(folder, tmp_path, model, keys, layouts):
    options = {"num_fewshot": keys.get("fewshot"), "limit": keys.get("limit"), "apply_chat_template": "chat" in keys}
    (reference,) = run_ranks(1, with_transformers, folder / model, folder / "tasks", ["all_kinds"], SEQ_LEN, **options)
    written = [reference[1]["write", number][0][0] for number in range(4)]
    assert len(set(written)) > 2 and len({len(text) for text in written}) > 1
    unmasked = {"document_mask": False}  # The requests are kept apart all the same.
    configs = [
        config_for(folder, tmp_path / str(i), model, parallel=layout, eval=keys, data=unmasked)
        for i, layout in enumerate(layouts)
    ]
    for i, said in enumerate(run_ranks(4, rank_evaluate, configs)[0]):
        assert f"requests do not fit data.seq_len={SEQ_LEN}" in said and "bits_per_byte" in said
        assert ("eval.fewshot has no effect on rolling" in said) == ("fewshot" in keys)
        assert_equal_to(reference, tmp_path / str(i))


@pytest.mark.slow
def test_a_run_of_adapters_scores_as_peft_does(folder, tmp_path):
    (tmp_path / "text.txt").write_text("The tide comes in. " * 100)
    keys = {"data": {"train": str(tmp_path / "text.txt")}, "train": {"steps": 2}, "lora": {"rank": 2}}
    config = config_for(folder, tmp_path, optimizer={"lr": 0.05, "warmup_steps": 0}, parallel={"tp": 2}, **keys)
    run_ranks(2, rank_train, config)
    export(tmp_path / "run", tmp_path / "peft", "peft", None, print, None, 1)
    run_ranks(2, rank_evaluate, [config])
    arguments = folder / "llama", folder / "tasks", ["all_kinds"], SEQ_LEN, tmp_path / "peft"
    assert_equal_to(run_ranks(1, with_transformers, *arguments)[0], tmp_path)


@pytest.mark.slow
def test_ruler_is_sized_by_the_runs_tokenizer_whose_code_does_not_run(folder, tmp_path):
    import lm_eval

    model = tmp_path / "model"
    make_model(model, max_position_embeddings=1024)
    make_tokenizer(model, adds_bos=True)
    lengths, ruler = [704, 896], Path(lm_eval.__file__).with_name("tasks") / "ruler"
    options = {"metadata": {"tokenizer": str(model), "max_seq_lengths": lengths}}
    options["samples"] = {"niah_single_1": [0, 1, 500, 501]}
    (reference,) = run_ranks(1, with_transformers, model, ruler, ["niah_single_1"], 1024, **options)

    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    own_class = {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings | own_class))
    keys = {"tasks": "niah_single_1", "ruler_lengths": lengths, "limit": 2}
    config = config_for(folder, tmp_path, model, data={"seq_len": 1024}, parallel={"sp": 2}, eval=keys)
    run_ranks(2, rank_evaluate, [config])
    assert_equal_to(reference, tmp_path)
    assert [row["metric"] for row in results(tmp_path)["benchmarks"]] == ["704", "896"]
    assert not (tmp_path / "ran").exists()


def evaluate_in_small_messages(config, stride):
    """The ranks answer every request, `stride` at a time, as if the harness had sent them so."""
    answer = Benchmarks._continuations

    def in_parts(benchmarks, message, model, job):
        prompts, firsts = message["prompts"], range(0, len(message["prompts"]), stride)
        parts = (message | {"prompts": prompts[i : i + stride], "done": message["done"] + i} for i in firsts)
        return [ids for part in parts for ids in answer(benchmarks, part, model, job)]

    Benchmarks._continuations = in_parts
    return rank_evaluate([config])


@pytest.mark.slow
def test_repeats_are_sampled_apart_and_alike_on_any_layout(folder, tmp_path):
    generation = {"do_sample": True, "temperature": 2, "top_k": 50, "max_gen_toks": 6, "until": []}
    keys = {"doc_to_text": "q", "doc_to_target": "q", "repeats": 3, "generation_kwargs": generation}
    write_task(tmp_path / "tasks", "drawn", [{"q": "a"}, {"q": "bc"}], **keys)
    for ranks, stride in (1, 6), (2, 4):
        settings = {"tasks": "drawn", "task_dir": str(tmp_path / "tasks")}
        run_ranks(ranks, evaluate_in_small_messages, config_for(folder, tmp_path / str(ranks), eval=settings), stride)
    answers = read_answers(tmp_path / "1")
    assert len(set(flat([*answers.values()]))) == 6 and answers == read_answers(tmp_path / "2")


def likelihoods_of(config, weights, sequences, targets):
    return log_likelihoods(Scorer(start_trainer(config, weights), Job(), print), sequences, targets, 32, 2)


def test_a_continuation_is_greedy_only_if_each_of_its_tokens_is_the_likeliest():
    config = make_config()
    weights, tokens = loud_weights(config), [7, 3]
    model = reference_model(config, weights)[0]
    while len(tokens) < 33:
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    sequences, targets = [tokens, tokens[:5], tokens[:5], [*tokens[:8], tokens[8] ^ 1], tokens[:2]], [31, 3, 4, 4, 1]
    found = run_ranks(2, likelihoods_of, config, weights, sequences, targets)[0]
    assert [is_greedy for _, is_greedy in found] == [True, True, False, False, False]
    for ids, count, (score, _) in zip(map(torch.tensor, sequences), targets, found, strict=True):
        chances = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        assert score == pytest.approx(chances[-count:].sum().item(), **CLOSE)


def test_short_requests_fill_their_rows_and_reach_every_data_parallel_rank():
    sizes = [20 + i * 37 % 200 for i in range(1000)]
    for dp_size in (1, 8, 64):
        length = _row_length(sizes, 2**17, dp_size)
        rows = len(PackedRequests([[0] * size for size in sizes], [1] * 1000, length))
        assert dp_size <= rows <= 1.02 * sum(sizes) / length + 1
    assert _row_length([2**16 + 2, 5], 2**17, 64) == 2**17


def refusal_of(config):
    with pytest.raises(Refusal) as refusal, closing(Benchmarks(config, Team(), print)) as benchmarks:
        benchmarks.open()
    return str(refusal.value)


def test_what_needs_no_task_is_refused_without_the_harness(folder, tmp_path, monkeypatch):
    cases = {"is no folder": {"task_dir": str(folder / "tasks/choice.yaml")}, "are cut to": {"ruler_lengths": [161]}}
    for message, keys in cases.items():
        assert message in refusal_of(config_for(folder, tmp_path, eval=keys))
    monkeypatch.setattr("ithaca.engine.evaluation.benchmarks.find_spec", lambda name: None)
    assert 'pip install -e ".[eval]"' in refusal_of(config_for(folder, tmp_path))


@pytest.mark.slow
def test_bad_tasks_are_refused_before_the_weights_are_read(folder, tmp_path):
    tasks, ran, rows = tmp_path / "tasks", tmp_path / "ran", [{"q": "a", "a": "b"}]
    plain = {"doc_to_text": "q", "doc_to_target": "a", "output_type": "loglikelihood"}
    write_task(tasks, "no_data", rows, **plain)
    (tasks / "no_data.jsonl").unlink()
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(ran)!r}) }}}}"
    write_task(tasks, "template", rows, **plain | {"doc_to_text": escape})
    write_task(tasks, "late_fault", [*rows, {"q": "a", "a": "b" * 200}], **plain)
    beams = {"output_type": "generate_until", "generation_kwargs": {"num_beams": 4, "max_gen_toks": 4}}
    write_task(tasks, "beams", rows, **plain | beams)
    cases = {
        "no_data": "its data is out of reach",
        "template": "SecurityError",
        "late_fault": "an answer has 200 tokens",
        "beams": "num_beams=4",
        "hellaswagg": "Did you mean hellaswag",
    }
    make_tokenizer(tmp_path / "no_weights")
    transformers.AutoConfig.from_pretrained(folder / "llama").save_pretrained(tmp_path / "no_weights")
    configs = [
        config_for(folder, tmp_path, tmp_path / "no_weights", eval={"tasks": name, "task_dir": str(tasks)})
        for name in cases
    ]
    for said in run_ranks(2, rank_evaluate, configs):
        for message, text in zip(cases.values(), said, strict=True):
            assert message in text
    assert not ran.exists()


def test_a_task_with_code_needs_trust_from_the_command_line(tmp_path, monkeypatch):
    from ithaca.engine.evaluation.harness.trust import INSTALLED, check_trusted

    def local(name, text):
        (tmp_path / f"{name}.yaml").write_text(text if isinstance(text, str) else yaml.safe_dump(text))
        return tmp_path / f"{name}.yaml"

    hellaswag, humaneval = INSTALLED / "hellaswag/hellaswag.yaml", INSTALLED / "humaneval/humaneval.yaml"
    function = local("function", "task: a\nfewshot_config: {samples: !function own.samples}")
    member = {"task": "hellaswag", "num_fewshot": 3}
    cases = [
        ("!function own.samples", [function]),
        ("!function own.samples", [local("includes", {"task": "b", "include": "function.yaml"})]),
        ("!function utils", [local("borrows", {"task": "c", "include": str(hellaswag), "dataset_path": "json"})]),
        ("sets dataset_path", [local("group", {"group": "d", "task": [member | {"dataset_path": "json"}]}), hellaswag]),
        ("'pandas'", [local("pickles", {"task": "e", "dataset_path": "pandas"})]),
        ("would fetch", [local("metric", {"task": "f", "metric_list": [{"metric": "someone/else", **MEAN}]})]),
        ("code that the model writes", [humaneval]),
        ("code that the model writes", [local("hides", {"task": "g", "unsafe_code": False}), humaneval]),
    ]
    monkeypatch.setenv("ITHACA_TRUSTED_TASKS", "one, another")
    for message, files in cases:
        with pytest.raises(Refusal, match=f"{message}.*ITHACA_TRUSTED_TASKS=mine"):
            check_trusted("mine", files)
        check_trusted("another", files)
    check_trusted("mine", [local("mix", {"group": "h", "task": [member], "metadata": {"version": 1}}), hellaswag])


def evaluate_with_a_task_that_waits(config, mark, disturbance):
    """The task's own code makes `mark`, and then never returns."""

    def disturb():
        while not mark.exists():
            threading.Event().wait(0.05)
        Job.stop_requested = True if disturbance == "stop" else psutil.Process(int(mark.read_text())).kill() or False

    if torch.distributed.get_rank() == 1:
        threading.Thread(target=disturb, daemon=True).start()
    return rank_evaluate([config])[0], psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize(("disturbance", "message"), [("stop", "was stopped"), ("kill", "process was killed")])
def test_all_ranks_end_if_one_is_stopped_or_the_harness_dies(folder, tmp_path, monkeypatch, disturbance, message):
    tasks, mark = tmp_path / "tasks", tmp_path / "mark"
    write_task(tasks, "waits", [{"q": "a"}], doc_to_text="q", doc_to_target="q", output_type="loglikelihood")
    with (tasks / "waits.yaml").open("a") as file:
        file.write("process_results: !function own.wait\n")
    code = f"open('{mark}.new', 'w').write(str(os.getpid())); os.rename('{mark}.new', '{mark}'); time.sleep(1000)"
    (tasks / "own.py").write_text(f"import os, time\ndef wait(*_): {code}\n")
    config = config_for(folder, tmp_path, eval={"tasks": "waits", "task_dir": str(tasks)})
    if disturbance == "stop":
        assert "!function own.wait" in refusal_of(config)
    monkeypatch.setenv("ITHACA_TRUSTED_TASKS", "waits")
    for said, children in run_ranks(2, evaluate_with_a_task_that_waits, config, mark, disturbance):
        assert message in said and not children
