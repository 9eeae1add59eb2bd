"""`ithaca ui` serves a web page to plan, launch and watch runs. `docs/ui.md` describes it."""

from importlib.util import find_spec
from pathlib import Path

from ...parallel_state.errors import Refusal


def ui(runs_dir: Path, port: int | None = None) -> None:
    if missing := [name for name in ("starlette", "uvicorn", "plotly") if not find_spec(name)]:
        raise Refusal(f'`ithaca ui` needs {", ".join(missing)}. In the checkout, run: pip install -e ".[ui]"')
    from .server import serve

    serve(runs_dir, port)
