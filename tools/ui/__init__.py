"""`ithaca ui`: a web page to plan, launch and watch runs. `docs/ui.md` describes it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ...parallel_state.errors import Refusal


def ui(
    runs_dir: Annotated[Path, typer.Argument(metavar="[RUNS_DIR]", help="The folder of the runs.")] = Path("runs"),
    port: Annotated[
        int | None, typer.Option(metavar="P", min=0, max=65535, help="Default: 8765, or any free port.")
    ] = None,
) -> None:
    """Plan, launch and watch runs in a browser."""
    if missing := [name for name in ("starlette", "uvicorn", "plotly") if not find_spec(name)]:
        raise Refusal(f'`ithaca ui` needs {", ".join(missing)}. In the checkout, run: pip install -e ".[ui]"')
    from .server import serve

    serve(runs_dir, port)
