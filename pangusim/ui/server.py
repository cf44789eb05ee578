"""The web server: Flask under Waitress, on loopback."""

import json
import logging
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from flask import Flask, Response, abort, request
from plotly.offline import get_plotlyjs, get_plotlyjs_version
from pydantic import ValidationError
from waitress.server import create_server

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.importing import MAX_LOG_BYTES
from pangusim.io.documents import MAX_DOCUMENT_BYTES
from pangusim.spec.frameworks import real_frameworks
from pangusim.ui.call import MAX_PINS, Answer, Call, Request, render
from pangusim.ui.fields import HARDWARE, LAYOUT_DEPENDS_ON, LOADS, fields, groups
from pangusim.ui.files import UPLOAD_NAME_BYTES, Files
from pangusim.ui.opening import published_runs, start
from pangusim.ui.tasks import TASKS, UPLOAD, Task, refusal
from pangusim.ui.workers import Workers

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8765
"""The same port from run to run keeps saved links working."""
LIVE_WORKERS, BACKGROUND_WORKERS = 3, 4
MAX_UPLOAD_BYTES = MAX_LOG_BYTES
MAX_UPLOAD_FILES = 16
_HEADERS = {
    # Plotly sets styles inline. Everything else must come from this server, and nothing may frame the page.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def _refuse_other_sites() -> None:
    """Flask has checked the Host by now. A page from anywhere else, even another local port, gets nothing."""
    origin = request.headers.get("Origin")
    if origin not in (None, f"http://{request.host}"):
        abort(403, "This server answers only its own page.")


def _parsed_request(text: str | bytes) -> Request:
    try:
        return Request.model_validate_json(text)
    except ValidationError as error:
        abort(400, f"The request is not valid: {error.errors()[0]['msg']}.")


def _save_uploads(folder: Path) -> None:
    """Save the request's files in `folder`, each under the last part of its name."""
    uploads = request.files.getlist("files")
    if not 0 < len(uploads) <= MAX_UPLOAD_FILES:
        raise InputError(Problem(f"{len(uploads)} files cannot be opened", f"choose 1 to {MAX_UPLOAD_FILES}"))
    folder.mkdir()
    for upload in uploads:
        name = (upload.filename or "").replace("\\", "/").replace(":", "_").rpartition("/")[2]
        try:
            upload.save(folder / name)
        except (OSError, ValueError):
            raise InputError(Problem(f"a file named {name[:80]!r} cannot be saved", "rename it")) from None


def _page(files: Files, opening: Answer) -> str:
    runs_by_set = defaultdict(list)
    for run in published_runs().values():
        runs_by_set[run["set"]].append(run)
    settings = {
        "opening": opening,
        "layoutDependsOn": LAYOUT_DEPENDS_ON,
        "maxPins": MAX_PINS,
        "maxUploadBytes": MAX_UPLOAD_BYTES,
        "maxRequestBytes": MAX_DOCUMENT_BYTES,
    }
    return render(
        "page.html",
        settings=settings,
        groups=groups(),
        profiles=fields()[HARDWARE].options,
        loads_key=LOADS,
        runs_by_set=runs_by_set,
        frameworks=real_frameworks(),
        has_search=files.search is not None,
    )


def create_app(files: Files, opening: Answer) -> Flask:
    """The application, with its workers started. `opening` has the fields of a page whose address gives none."""
    app = Flask(__name__)
    app.config |= {"TRUSTED_HOSTS": [LOOPBACK, "localhost"], "MAX_CONTENT_LENGTH": MAX_DOCUMENT_BYTES}
    app.before_request(_refuse_other_sites)
    warm_up = TASKS["estimate"], Call(Request(values=opening["values"]), files)
    live, background = Workers(LIVE_WORKERS, warm_up), Workers(BACKGROUND_WORKERS, warm_up)
    page, plotly_script = _page(files, opening), get_plotlyjs().encode()

    def answers(task: Task, asked: Request) -> Iterator[Answer]:
        """Closing the connection cancels the task, so a tab that is closed leaves nothing running."""
        is_cancelled = request.environ["waitress.client_disconnected"]
        return (live if task.is_live else background).run(task, Call(asked, files), is_cancelled)

    def as_lines(messages: Iterator[Answer]) -> Response:
        return Response((json.dumps(message) + "\n" for message in messages), mimetype="application/x-ndjson")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def index() -> str:
        return page

    @app.get("/report.css")
    def report_style() -> Response:
        return Response(render("report.css"), mimetype="text/css")

    @app.get("/plotly.js")
    def plotly() -> Response:
        response = Response(plotly_script, mimetype="text/javascript")
        response.set_etag(get_plotlyjs_version())
        response.make_conditional(request)
        return response

    @app.post("/api/<name>")
    def run_task(name: str) -> Response:
        if name not in TASKS:
            abort(404)
        if not request.is_json:
            abort(415)
        return as_lines(answers(TASKS[name], _parsed_request(request.get_data())))

    @app.post("/api/upload")
    def upload() -> Response:
        request.max_content_length = MAX_UPLOAD_BYTES + MAX_DOCUMENT_BYTES
        asked = _parsed_request(request.form.get("request", "{}"))
        folder = files.uploads / secrets.token_hex(UPLOAD_NAME_BYTES)
        asked.options["folder"] = folder.name
        try:
            _save_uploads(folder)
            *_, reply = answers(UPLOAD, asked)
        except InputError as error:
            reply = refusal(*error.problems)
        if not any(text.startswith(folder.name) for text in reply.get("values", {}).values()):
            shutil.rmtree(folder, ignore_errors=True)  # only a profile or loads are read again
        return as_lines(iter([reply]))

    return app


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, USUAL_PORT))
    try:
        return socket.create_server((LOOPBACK, port or 0))
    except OSError as error:
        cause = f"{port} cannot be used ({os.strerror(error.errno or 0)})"
        raise InputError(Problem(cause, "choose another", "port")) from None


def _stop(*_: object) -> None:
    """End the workers first, because Waitress waits for the requests that they are answering."""
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.exit()


def serve(source: Path | None, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve the page until Ctrl-C. `on_ready` is given its address.

    `source` is a file that the page can open, a search folder, or None for the example. Port 0 stands for any free
    one, and None for the usual one if it is free.
    """
    logging.getLogger("waitress").setLevel(logging.ERROR)
    with _listen(port) as listener, TemporaryDirectory(prefix="pangusim-ui-") as uploads:
        server = create_server(
            create_app(*start(source, Path(uploads).resolve())),
            sockets=[listener],
            threads=32,
            channel_request_lookahead=1,  # without it Waitress does not notice a closed connection
            max_request_body_size=MAX_UPLOAD_BYTES + MAX_DOCUMENT_BYTES,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        on_ready(f"http://{LOOPBACK}:{listener.getsockname()[1]}/")
        server.run()
