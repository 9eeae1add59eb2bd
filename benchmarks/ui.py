"""How long `ithaca ui` takes to open a long run that it has not seen, and to follow it. With Chromium, to draw it."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

ROW = (
    '{{"step": {0}, "loss": {1}, "grad_norm": {2}, "lr": 0.00029999871234567, "tokens": {3}, "targets": 4193280, '
    '"step_s": {2}, "data_s": 0.0001234567, "tokens_per_s": {4}, "tflops": 412.345678901234, '
    '"peak_memory_bytes": 61234567890, "mfu": 0.41692345678{5}}}\n'
)
VALID = ', "valid_loss": 2.25, "valid_loss/web": 2.5, "valid_loss/code": 2.0'


def write_run(folder: Path, steps: int) -> set[int]:
    """Gives the steps of its spikes."""
    rng, numbers = np.random.default_rng(0), np.arange(1, steps + 1)
    losses, noise = 2 + 8 / numbers**0.25 + rng.normal(0, 0.02, steps), 1 + rng.random(steps) / 10
    spikes = np.arange(1, 11) * steps // 11
    losses[spikes - 1] += 3
    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss, value in zip(numbers.tolist(), losses.tolist(), noise.tolist(), strict=True):
            file.write(ROW.format(step, loss, value, step * 2**22, 1e6 * value, VALID * (step % 1000 == 0)))
    return set(spikes.tolist())


def ask(address: str, name: str) -> tuple[float, dict[str, list[list[float]]]]:
    start = time.perf_counter()
    with build_opener(ProxyHandler({})).open(f"{address.replace('/?', '/api/curves?')}&name={name}") as answer:
        curves = json.load(answer)
    return time.perf_counter() - start, curves


def draw(address: str, browser: str) -> None:
    from playwright.sync_api import sync_playwright

    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-background-networking"]
    drawn = "(name) => document.getElementById('chart-peak_memory_bytes')?.data?.[0].name === name"
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=flags).new_page()
        for name, case in (("two", "a browser that has yet to load the page"), ("three", "an open page")):
            start = time.perf_counter()
            page.goto(f"{address}#runs/{name}")
            page.wait_for_function(drawn, arg=name, timeout=120_000)
            print(f"until all is drawn, in {case}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as root:
        spikes, metrics = write_run(Path(root, "one"), steps), Path(root, "one/metrics.jsonl")
        for name in ("two", "three"):  # each measurement gets a run that the server has not read
            Path(root, name).mkdir()
            Path(root, name, "metrics.jsonl").hardlink_to(metrics)
        print(f"{steps:,} steps, {metrics.stat().st_size / 1e6:,.0f} MB, in the page cache")
        command = [sys.executable, "-m", "ithaca.tools", "ui", root, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                address = server.stdout.readline().strip()
                seconds, curves = ask(address, "one")
                shown = spikes & set(curves["loss"][0])
                print(f"first answer: {seconds:.2f} s, with {len(shown)} of {len(spikes)} spikes")
                with metrics.open("a") as file:
                    file.write(ROW.format(steps + 1, 2.0, 1.0, 0, 1e6, ""))
                print(f"after one more step: {ask(address, 'one')[0]:.2f} s")
                if browser := shutil.which("chromium"):
                    draw(address, browser)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
