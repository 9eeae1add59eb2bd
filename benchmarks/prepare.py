"""`ithaca prepare` against the tokenizer's own batch rate, and its memory at 1× and 10× the input.

    python -m benchmarks.prepare rate [--megabytes 40]
    python -m benchmarks.prepare memory [--megabytes 15]

The text is Python's standard library, one file a document, repeated up to the size. 15 MB hold all of it, so that
1× and 10× have the same longest document.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow
import zstandard
from pyarrow import parquet

from ithaca.engine.data.files import stdlib_files
from ithaca.engine.data.tokenizer import Tokenizer

BATCH = 1000  # documents, as in `datasets.map`
KINDS = ["a.jsonl", "a.jsonl.zst", "a.json", "a.parquet", "a.txt"]


def documents(megabytes: float) -> Iterator[str]:
    left = megabytes * 1e6
    for text in cycle([Path(file).read_text("utf-8", "replace") for file in stdlib_files()]):
        if (left := left - len(text.encode())) < 0:
            return
        yield text


def write(path: Path, megabytes: float) -> None:
    texts = documents(megabytes)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": list(texts)}), path, row_group_size=BATCH)
        return
    with (zstandard.open if path.suffix == ".zst" else open)(path, "wt", encoding="utf-8") as file:
        if path.suffix == ".json":
            json.dump([{"text": text} for text in texts], file)
        else:
            file.writelines(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n" for text in texts)


def command(path: Path, tokenizer: str) -> list[str]:
    output = tempfile.mkdtemp(dir=path.parent)
    return [
        sys.executable,
        "-m",
        "ithaca.tools",
        "prepare",
        str(path),
        "--tokenizer",
        tokenizer,
        f"--output={output}/c",
    ]


def rate(folder: Path, name: str, megabytes: float, repeats: int) -> None:
    """The tokenizer has its texts in memory, and its results go unread. Each figure is the best of its runs."""
    write(folder / "a.jsonl", megabytes)
    (folder / "one.jsonl").write_text('{"text": "a"}\n')
    texts, runs = list(documents(megabytes)), {}

    def tokenise(method: str) -> float:
        encode, rest = getattr(Tokenizer(name, "--tokenizer").backend, method), iter(texts)
        start = time.perf_counter()
        while batch := list(islice(rest, BATCH)):
            encode(batch, add_special_tokens=False)
        return time.perf_counter() - start

    def prepare(file: str) -> float:
        start = time.perf_counter()
        subprocess.run(command(folder / file, name), check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    for _ in range(repeats):
        for key in ("encode_batch", "encode_batch_fast", "a.jsonl", "one.jsonl"):
            runs.setdefault(key, []).append(prepare(key) if key.endswith(".jsonl") else tokenise(key))
    best = {key: min(times) for key, times in runs.items()}
    whole, start_up = best.pop("a.jsonl"), best.pop("one.jsonl")
    best |= {"prepare, the whole command": whole, f"prepare, less {start_up:.2f} s to start": whole - start_up}
    print(f"{megabytes:g} MB, {name}, {len(os.sched_getaffinity(0))} cores")
    for key, seconds in best.items():
        print(f"{key:32}{megabytes / seconds:8.2f} MB/s{best['encode_batch_fast'] / seconds:8.0%}")


def peak_mib(words: list[str]) -> float:
    """Of all its processes together, with shared pages counted once."""
    run, peak = psutil.Popen(words, stdout=subprocess.DEVNULL), 0
    while run.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_full_info().pss for process in (run, *run.children())))
        time.sleep(0.1)
    if run.returncode:
        raise SystemExit(run.returncode)
    return peak / 2**20


def memory(folder: Path, name: str, megabytes: float, kinds: list[str]) -> None:
    for kind in kinds:
        for size in (megabytes, 10 * megabytes):
            write(folder / kind, size)
            print(f"{kind:14}{size:8g} MB{peak_mib(command(folder / kind, name)):8.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["rate", "memory"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=float)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "rate":
            rate(Path(folder), options.tokenizer, options.megabytes or 40, options.repeats)
        else:
            memory(Path(folder), options.tokenizer, options.megabytes or 15, options.kinds)


if __name__ == "__main__":
    main()
