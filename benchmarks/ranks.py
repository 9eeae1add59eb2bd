"""Local ranks that start once and then work when asked. In between they sleep, so that several sets can take turns."""

import json
import os
import select
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",  # DeepSpeed wants these two; the ranks meet through a file
    "MASTER_PORT": "29731",
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # as Ithaca's launcher sets it
    "HF_HUB_OFFLINE": "1",
    "DS_ACCELERATOR": "cpu",
}
IN_TURNS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # a pool of compilers would work on during another contender's turn
OUT_OF_MEMORY = "out of memory", "OutOfMemoryError", "_ALLOC_FAILED"  # the last is cuBLAS's


class Crashed(Exception):
    """Its text is the end of the ranks' output."""


class OutOfMemory(Crashed):
    pass


class Ranks:
    """Each runs `python -m module FOLDER *arguments`. FOLDER has the model's `config.json`.

    `wrappers` has for each rank the start of its command, which must `exec` the rest.
    """

    def __init__(
        self,
        module: str,
        model: dict[str, Any],
        arguments: Sequence[str],
        count: int = 2,
        takes_turns: bool = True,
        wrappers: Sequence[Sequence[str]] = (),
    ) -> None:
        shared = os.environ | ENVIRONMENT | (IN_TURNS if takes_turns else {})
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "config.json").write_text(json.dumps(model))
            self._log, self._name = folder / "log", " ".join(arguments)
            os.mkfifo(folder / "answers")
            self._answers = stack.enter_context(open(os.open(folder / "answers", os.O_RDWR)))
            log, self._processes = stack.enter_context(self._log.open("a")), []
            for rank in range(count):
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
                wrapper = wrappers[rank] if wrappers else []
                command, env = [*wrapper, sys.executable, "-m", module, folder, *arguments], shared | place
                process = subprocess.Popen(command, bufsize=0, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log)
                self._processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def ask(self) -> dict[str, Any]:
        """Let the ranks work once, and give rank 0's answer."""
        for process in self._processes:
            with suppress(BrokenPipeError):
                process.stdin.write(b"\n")
        while not select.select([self._answers], [], [], 0.5)[0]:
            if codes := [code for process in self._processes if (code := process.poll()) is not None]:
                output = self._log.read_text(errors="replace")
                error = OutOfMemory if any(words in output for words in OUT_OF_MEMORY) else Crashed
                raise error(f"`{self._name}` ended with code {codes[0]}:\n{output[-4000:]}")
        return json.loads(self._answers.readline())


def join(folder: str, device_type: str) -> Any:
    """In a rank: meet the others, and give this rank's device."""
    import torch
    import torch.distributed as dist

    rank, world, on_gpu = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device_type == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    store = dist.FileStore(f"{folder}/store", world)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world)
    sys.excepthook = _crash
    return device


def _crash(_: object, error: BaseException, __: object) -> NoReturn:
    """An ordinary exit would wait for the ranks that are still in a collective."""
    traceback.print_exception(error)
    sys.stderr.flush()
    os._exit(1)


def await_turn() -> None:
    """In a rank: wait for the next `Ranks.ask`, or end with the parent."""
    if not sys.stdin.readline():
        os._exit(0)  # the interpreter's own teardown sometimes hangs on gloo's threads


def answer(folder: str, figures: dict[str, Any]) -> None:
    if os.environ["RANK"] == "0":
        # Opened only to write, it would wait for ever if the parent were gone.
        with open(os.open(f"{folder}/answers", os.O_RDWR), "w") as answers:
            print(json.dumps(figures), file=answers)
