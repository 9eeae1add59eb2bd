"""Prepares conversations at 1× and 10×, and measures the time and memory to a rank's first batch, beside raw ones.

    python -m benchmarks.conversations [--megabytes 6] [--tokenizer NAME_OR_DIR]

The conversations are made of lines of Python's standard library, with lengths that are log-normal, so that some are
too long for the sample. Each start is a new process, timed from when its imports of Ithaca are done; the files are in
the page cache. A prepared source of up to 2²⁴ tokens is read whole at start-up, and a larger one is not.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from ithaca.engine.config.schema import Config
from ithaca.engine.data import open_samples
from ithaca.engine.data.files import stdlib_files

BATCH = 32
MODEL = {
    "vocab_size": 2**18,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Start(NamedTuple):
    seconds: float
    peak_mib: float
    tokens: int
    digest: str
    """Digests the first batch's tokens, masks and document boundaries."""


def write(path: Path, megabytes: float) -> None:
    lines = [line for file in stdlib_files() for line in Path(file).read_text("utf-8", "replace").splitlines()]
    lines, draw = [line.strip() for line in lines if line.strip()], random.Random(0)

    def text() -> str:
        count = min(round(draw.lognormvariate(2.4, 1)) + 1, 2000)
        first = draw.randrange(len(lines) - count)
        return "\n".join(lines[first : first + count])

    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            roles = ("user", "assistant") * draw.choice([1, 1, 2, 3])
            file.write(json.dumps({"messages": [{"role": role, "content": text()} for role in roles]}).encode() + b"\n")


def prepare(path: Path, options: argparse.Namespace) -> float:
    command = [sys.executable, "-m", "ithaca.tools", "prepare", str(path), f"--output={path.with_suffix('')}"]
    command += [f"--tokenizer={options.tokenizer}", f"--chat-template={options.template}", "--skip-broken"]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def first_batch(source: Path, options: argparse.Namespace) -> Start:
    data = {"train": str(source), "tokenizer": options.tokenizer, "seq_len": options.seq_len}
    chat = {"template": options.template, "broken": "skip"}
    config, start = Config.model_validate({"model": MODEL, "data": data | {"chat": chat}}), time.perf_counter()
    samples, digest = open_samples(config), xxhash.xxh3_64()
    for sample in (samples[i] for i in range(BATCH)):
        assert sample.learned is not None
        digest.update(sample.tokens.tobytes() + sample.learned.tobytes() + sample.document_starts.tobytes())
    seconds = time.perf_counter() - start
    # Unlike `ru_maxrss`, this does not include the parent's peak.
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return Start(seconds, peak_kib / 1024, samples.state(0)["sources"][0]["order"]["size"], digest.hexdigest())


def in_a_new_process(source: Path, options: argparse.Namespace) -> Start:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_batch, source, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=6)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--template", default="plain", help="as data.chat.template")
    parser.add_argument("--seq-len", type=int, default=4096)
    options = parser.parse_args()
    print(f"{options.tokenizer}, {len(os.sched_getaffinity(0))} cores, {BATCH} samples of {options.seq_len:,} tokens")
    print(f"{'':14}{'MB':>8}{'tokens that fit':>17}{'prepare, s':>12}{'first batch, s':>16}{'peak MiB':>10}")

    def measure(name: str, megabytes: float, source: Path, preparing: str) -> Start:
        start = in_a_new_process(source, options)
        figures = f"{start.tokens:17,}{preparing:>12}{start.seconds:16.2f}{start.peak_mib:10.0f}"
        print(f"{name:14}{megabytes:8g}{figures}", flush=True)
        return start

    with tempfile.TemporaryDirectory() as folder:
        raw = None
        for scale in 1, 10:
            write(path := Path(folder, f"chats{scale}.jsonl"), megabytes := scale * options.megabytes)
            raw = raw or measure("raw, 1×", megabytes, path, "")
            made = measure(f"prepared, {scale}×", megabytes, path.with_suffix(""), f"{prepare(path, options):.1f}")
            if scale == 1 and (made.tokens, made.digest) != (raw.tokens, raw.digest):
                raise SystemExit("The prepared conversations give another first batch than the raw ones.")
    print("At 1×, the raw and the prepared first batch are the same.")


if __name__ == "__main__":
    main()
