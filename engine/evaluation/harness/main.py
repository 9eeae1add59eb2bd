"""The harness's process loads and checks the tasks, and then scores each one that rank 0 names, as often as asked."""

import json
import pickle
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub

from ....parallel_state.errors import Failure, Refusal
from .model import IthacaLM
from .process import HarnessSpec
from .tasks import Benchmark, Catalogue
from .text import Text


def main(pipe: Connection) -> None:
    def ask(message: dict[str, Any]) -> Any:
        pipe.send_bytes(json.dumps(message, default=str).encode())
        return json.loads(pipe.recv_bytes())

    spec: HarnessSpec = pickle.loads(pipe.recv_bytes())  # This process's parent wrote it, so it is safe to unpickle.
    if hub.HF_HUB_OFFLINE:
        sys.addaudithook(_stay_offline)
    try:
        text = Text(spec)
        benchmarks, notes = _open(spec, text)
        name = ask({"kind": "ready", "notes": notes})
        while True:
            with _explained(Failure, f"the harness failed on {name}"):
                results = benchmarks[name].score(IthacaLM(text, spec, ask))
            name = ask({"kind": "results", **results})
    except Failure as error:
        ask({"kind": "error", "message": str(error), "needs_network": isinstance(error, _NoData)})


def _open(spec: HarnessSpec, text: Text) -> tuple[dict[str, Benchmark], list[str]]:
    catalogue, benchmarks, notes = Catalogue(spec), {}, []
    with tempfile.TemporaryDirectory() as folder:
        text.save_tokenizer(Path(folder))
        for name in spec.settings.benchmarks:
            with _explained(Refusal, f"eval.tasks has {name}, which cannot be loaded"):
                benchmarks[name] = catalogue.load(name, folder)
            with _explained(Refusal, f"eval.tasks has {name}, whose prompts cannot be made"):
                notes += benchmarks[name].check(IthacaLM(text, spec))
    return benchmarks, [*catalogue.notes, *notes, *text.notes]


class _NoData(Refusal):
    """A task needs something that is not on this machine."""


@contextmanager
def _explained(kind: type[Failure], what: str) -> Iterator[None]:
    try:
        yield
    except Failure as error:
        raise kind(f"{what}: {error}") from None
    except Exception as error:  # A task can raise anything.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500].rstrip('.')}"
        if isinstance(error, OSError) or type(error) is LookupError:  # NLTK raises the second for its missing files.
            raise _NoData(f"{what}, since its data is out of reach ({cause})") from None
        raise kind(f"{what} ({cause}). Mend the task, or leave it out.") from None


def _stay_offline(event: str, arguments: tuple[Any, ...]) -> None:
    """Some tasks fetch files past the hub's library, and on a node without a network each try would take minutes."""
    if event == "socket.getaddrinfo":
        raise socket.gaierror(socket.EAI_FAIL, f"HF_HUB_OFFLINE=1 keeps it from reaching {arguments[0]}")


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
