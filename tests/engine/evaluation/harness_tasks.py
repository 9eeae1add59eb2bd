"""Local tasks for lm-evaluation-harness, with data that is made up here."""

import json
from pathlib import Path

import yaml

from tests.tiny_hf import write_records

WORDS = ["tide", "boat", "gull", "rope", "mast", "oar", "reef", "harbour", "fog"]
MEAN = {"aggregation": "mean", "higher_is_better": True}


def words(start, count):
    return " ".join(WORDS[(start + i * i) % len(WORDS)] for i in range(count))


def write_task(folder, name, records, **keys):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    write_records(data := folder / f"{name}.jsonl", *records)
    files = {"data_files": {"test": str(data), "train": str(data)}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"} | keys
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def write_tasks(folder):
    """`all_kinds` has a task of each kind. With a context of 160 bytes, the longest prompts and texts do not fit."""
    questions = [{"q": words(i, 1 + 5 * i), "options": [words(i + j, j + 1) for j in range(3)]} for i in range(7)]
    questions = [each | {"label": i % 3} for i, each in enumerate(questions)]
    choice = {"doc_to_text": "Q: {{q}}\nA:", "doc_to_choice": "options", "doc_to_target": "label"}
    write_task(folder, "choice", questions, output_type="multiple_choice", fewshot_split="train", **choice)
    pairs = [{"q": words(i, 1 + 9 * i) + "." * i, "a": words(i, 1)} for i in range(5)]
    plain = {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "fewshot_split": "train"}
    write_task(folder, "cloze", pairs, output_type="loglikelihood", description="Go on.\n", **plain)
    texts = [{"text": words(i, count)} for i, count in enumerate([1, 20, 110])]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0}
    write_task(folder, "rolling", texts, **rolling)
    generation = {"until": ["bl", "C", "e", "R", "\n"], "max_gen_toks": 12, "do_sample": False}
    metrics = [{"metric": "exact_match", **MEAN}]
    write_task(folder, "write", pairs, generation_kwargs=generation, metric_list=metrics, gen_prefix="So", **plain)
    group = {"group": "all_kinds", "task": ["choice", "cloze", "rolling", "write"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    Path(folder, "all_kinds.yaml").write_text(yaml.safe_dump(group))


def offline_variables(folder):
    """RULER fetches NLTK's sentence splitter unless its folder is there, although the needle tasks do not use it."""
    Path(folder, "nltk/tokenizers/punkt_tab").mkdir(parents=True, exist_ok=True)
    return {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{folder}/datasets", "NLTK_DATA": f"{folder}/nltk"}


def with_transformers(model, task_dir, tasks, seq_len, adapters=None, **options):
    """The harness's results with its own back end. Run it in a process that has `offline_variables`."""
    import datasets
    import huggingface_hub
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True  # It may have been preloaded.
    lm = HFLM(str(model), device="cpu", dtype="float32", max_length=seq_len, peft=adapters and str(adapters))
    manager = TaskManager(include_path=task_dir, include_defaults=False, metadata=options.pop("metadata", None))
    results = simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)
    answers = {(task, each["doc_id"]): each["resps"] for task, own in results["samples"].items() for each in own}
    return json.loads(json.dumps(results["results"], default=float)), answers


def read_answers(folder):
    rows = map(json.loads, Path(folder, "answers.jsonl").read_text().splitlines())
    return {(row["task"], row["doc_id"]): row["resps"] for row in rows}
