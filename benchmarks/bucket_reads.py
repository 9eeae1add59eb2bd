"""Reads training steps from token files in a bucket, and reports the requests, the bytes and the rate.

The server is the tests' own, on loopback, and it delays every answer by `--latency-ms`. It answers one request at a
time and shares this machine's cores, so the rate is a floor. The cache is emptied before each step, except for the
indexes of a packed source: a real corpus is too large for one step to find another's tokens there.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import integrity, open_samples, stored_files
from ithaca.engine.runtime.batches import Batcher
from ithaca.engine.storage.page_cache import PageCache
from ithaca.parallel_state.manager import ProcessGroupManager
from tests.s3_server import Server, forget_credentials, s3_server

from .start_up import SUFFIXES, link_set, write_shard

SHARDS, SHARD_TOKENS, STEP_TOKENS = 32, 2 * 10**6, 2**18
CASES = {
    "8K windows": ("prepared", {"seq_len": 2**13}),
    "128K windows": ("prepared", {"seq_len": 2**17}),
    "8K packed": ("prepared", {"seq_len": 2**13, "pack": True}),
    "8K windows, no checksums": ("foreign", {"seq_len": 2**13}),
    "8K packed, no checksums": ("foreign", {"seq_len": 2**13, "pack": True}),
}


def forget_pages(but_for: set[str]) -> None:
    kept, stored_files.pages = stored_files.pages.held(but_for), PageCache()
    stored_files.pages.adopt(kept)


def measure(server: Server, title: str, steps: int, indexes: set[str], data: dict[str, Any]) -> None:
    batch = STEP_TOKENS // data["seq_len"]
    config = config_from_dict({"extends": "llama3.1-8b", "data": data, "train": {"global_batch": batch}})
    batcher = Batcher(config, ProcessGroupManager.alone(torch.device("cpu")))
    forget_pages(set())
    server.requests()
    samples, seconds = open_samples(config), 0.0
    at_start = len(server.requests())
    for step in range(steps):
        forget_pages(indexes if data.get("pack") else set())
        start = time.perf_counter()
        batcher(samples, step * batch)
        seconds += time.perf_counter() - start
    requests, tokens = server.requests(), steps * STEP_TOKENS
    fetched = sum(request["bytes"] for request in requests)
    print(
        f"{title:<28}{at_start:>10,}{len(requests) / (steps * batch):>11.1f}{fetched / (4 * tokens):>16.1f}"
        f"{tokens / seconds:>12,.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--steps", type=int, default=4, help=f"each has {STEP_TOKENS:,} tokens")
    args = parser.parse_args()
    forget_credentials()
    integrity.START_UP_BYTES = 0  # A real corpus without checksums is too large for a start to compute them.
    with s3_server() as server, tempfile.TemporaryDirectory() as name:
        os.environ.update(server.environment)
        server.client().create_bucket(Bucket="corpus")
        write_shard(original := Path(name, "original"), SHARD_TOKENS, 0)
        for kind, suffixes in ("prepared", SUFFIXES), ("foreign", SUFFIXES[:2]):
            link_set(Path(name, kind, "web"), SHARDS, [original], suffixes)
            server.upload(Path(name, kind), f"s3://corpus/{kind}")
        indexes = {f"s3://corpus/{path.relative_to(name)}" for path in Path(name).glob("*/*.idx")}
        server.misbehave(latency_s=args.latency_ms / 1000)
        print(f"{SHARDS} shards of {SHARD_TOKENS:,} int32 tokens, and {args.latency_ms:g} ms for each request")
        print(f"{'':<28}{'requests':>10}{'requests':>11}{'bytes fetched':>16}{'tokens':>12}")
        print(f"{'':<28}{'to start':>10}{'a sample':>11}{'over used':>16}{'a second':>12}")
        for title, (kind, data) in CASES.items():
            measure(server, title, args.steps, indexes, data | {"train": f"s3://corpus/{kind}/web"})


if __name__ == "__main__":
    main()
