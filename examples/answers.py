"""The examples' data: prompts and completions, with the loss on the completions."""

import json
from pathlib import Path

from transformers import AutoTokenizer


def load_answers(path: str, model: str) -> list[dict[str, list[int]]]:
    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for record in map(json.loads, filter(bytes.strip, Path(path).read_bytes().splitlines())):
        prompt = tokenizer.encode(record["prompt"])
        answer = [*tokenizer.encode(record["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows
