"""Defines the routes, and serves them on loopback."""

import base64
import hashlib
import inspect
import json
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError, validate_call
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from ...parallel_state.errors import Failure, Refusal
from .control import Control
from .folder import RunsFolder
from .gate import Gate
from .planning import Planner
from .states import States
from .watching import Watching
from .wording import Invalid, in_page_words

DEFAULT_PORT = 8765
MAX_REQUEST_BYTES = 2**16
_PAGE = Path(__file__).parent / "page"


def serve(runs_dir: Path, port: int | None) -> None:
    token = secrets.token_urlsafe(32)
    app, listener = make_app(runs_dir, token), _listen(port)
    # There is no access log, which would hold the token. Without sockets, a handshake is a request like any other.
    config = uvicorn.Config(
        app, lifespan="off", ws="none", proxy_headers=False, log_level="error", timeout_graceful_shutdown=2
    )
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def make_app(runs_dir: Path, token: str) -> Gate:
    folder = RunsFolder(runs_dir)
    states = States(folder)
    planner, watching = Planner(folder), Watching(folder, states)
    control = Control(folder, states, planner)
    reading = [planner.options, watching.runs, watching.run, watching.curves, watching.layers]
    acting = [planner.plan, planner.search, control.launch, control.stop, control.resumption, control.resume]
    files = {path.name: path for path in _PAGE.iterdir() if path.suffix in (".js", ".css")}
    files["plotly.js"] = Path(str(resources.files("plotly") / "package_data/plotly.min.js"))
    # The map gives the token to the modules that other modules import.
    imports = json.dumps({"imports": {f"/{name}": f"/{name}?token={token}" for name in files}})
    index = (_PAGE / "index.html").read_text("utf-8").replace("$imports", imports).replace("$token", token)
    routes = [
        Route("/", lambda _: HTMLResponse(index)),  # Compression rewrites a response, so each is new.
        Route("/api/alive", _alive),
        *(_file(name, path) for name, path in files.items()),
        *(_api(function, "GET") for function in reading),
        *(_api(function, "POST") for function in acting),
    ]
    app = Starlette(
        routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=1)], max_body_size=MAX_REQUEST_BYTES
    )
    return Gate(app, token, f"sha256-{base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()}")


async def _alive(_: Request) -> Response:
    """It needs no thread, so it answers even while all of them wait for a search."""
    return _json({})


def _file(name: str, path: Path) -> Route:
    kind = "text/css" if name.endswith(".css") else "text/javascript"
    headers = {"cache-control": "private, max-age=86400"}  # The next server has another token, and so other addresses.
    return Route(f"/{name}", lambda _: FileResponse(path, headers=headers, media_type=kind))


def _api(function: Callable[..., Any], method: str) -> Route:
    """The function's arguments come from the query, or from a JSON body, and are checked by their annotations."""
    checked, names = validate_call(function), inspect.signature(function).parameters

    async def endpoint(request: Request) -> Response:
        try:
            given = dict(request.query_params if method == "GET" else await request.json())
        except (ValueError, TypeError, RecursionError):
            return _json({"error": "the request must be a JSON object"}, 400)
        try:
            return _json(await run_in_threadpool(checked, **{name: given[name] for name in names if name in given}))
        except ValidationError as error:  # Whatever can be typed is text, so only an edited address comes here.
            field = str(next(reversed(error.errors()[0]["loc"]), "request"))
            return _json({"error": f"The address has no valid value for `{field}`.", "field": field}, 400)
        except (Failure, OSError) as error:
            field = error.field if isinstance(error, Invalid) else None
            status = 400 if isinstance(error, Refusal) else 500
            return _json({"error": in_page_words(str(error)), "field": field}, status)

    return Route(f"/api/{function.__name__}", endpoint, methods=[method])


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), status, media_type="application/json")


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise Refusal(f"--port {port} cannot be used: {error.strerror}. Choose another, or leave it out.") from None
