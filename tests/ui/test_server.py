"""What the real server refuses, and how its workers are stopped."""

import http.client
import json
import multiprocessing
import socket
from urllib.parse import urlsplit

import pytest
from support import ROOT
from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.test import encode_multipart

import pangusim
from pangusim.ui import tasks, workers
from pangusim.ui.call import Call, Request
from pangusim.ui.files import Files

EXAMPLES = ROOT / "examples"
JSON = {"Content-Type": "application/json"}


def send(address, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, response.read()


def ask(address, task, **request):
    _, lines = send(address, "POST", f"/api/{task}", json.dumps(request), JSON)
    return json.loads(lines.splitlines()[-1])


def upload(address, values, *paths, name=None):
    form = MultiDict({"request": json.dumps({"values": values})})
    for path in paths:
        form.add("files", FileStorage(path.open("rb"), name or path.name))
    boundary, body = encode_multipart(form)
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return json.loads(send(address, "POST", "/api/upload", body, headers)[1])


def test_only_its_own_page_is_answered(address):
    port = urlsplit(address).port
    assert urlsplit(address).hostname == "127.0.0.1"
    assert send(address, "GET", "/", headers={"Host": f"localhost:{port}"})[0] == 200
    assert send(address, "GET", "/", headers={"Host": f"other.invalid:{port}"})[0] == 400
    for origin in ("http://other.invalid", f"http://127.0.0.1:{port + 1}", "null"):
        for path in ("/api/estimate", "/api/upload"):
            assert send(address, "POST", path, "{}", JSON | {"Origin": origin})[0] == 403
    assert send(address, "POST", "/api/estimate", "{}", {"Content-Type": "text/plain"})[0] == 415


def test_requests_past_a_limit_are_refused(address, small):
    assert send(address, "POST", "/api/estimate", json.dumps({"values": {"model": "x" * 2**20}}), JSON)[0] == 413
    assert send(address, "POST", "/api/compare", json.dumps({"pins": [small] * 7}), JSON)[0] == 400
    assert send(address, "POST", "/api/upload", headers={"Content-Length": str(2**29)})[0] == 413
    options = {"key": "training.global_batch", "values": ", ".join(map(str, range(1, 42)))}
    assert "1 to 40" in ask(address, "sweep", values=small, options=options)["problems"][0]["message"]


@pytest.mark.parametrize(
    ("key", "file"),
    [
        ("model", ROOT / "pangusim/data/models/deepseek-v3.yaml"),
        ("cluster.hardware", EXAMPLES / "our-a2.yaml"),
        ("routing.loads", EXAMPLES / "expert_loads.csv"),
    ],
)
def test_a_request_can_name_no_path(address, small, tmp_path, key, file):
    (problem,) = ask(address, "estimate", values=small | {key: str(file)})["problems"]
    assert problem["key"] == key and "neither shipped nor uploaded" in problem["message"]
    if key != "model":
        scenario = pangusim.load_scenario(EXAMPLES / "small-moe.yaml", {key: str(file)})
        (path := tmp_path / "job.json").write_text(json.dumps(scenario.to_dict()))
        assert "values" not in upload(address, small, path)


def test_an_uploaded_profile_is_used_and_keeps_its_name(address, small):
    values = upload(address, small, EXAMPLES / "our-a2.yaml", name="../我们的 a2.yaml")["values"]
    assert values["cluster.hardware"].partition("/")[2] == "我们的 a2.yaml"
    assert ask(address, "estimate", values=values)["problems"] == []
    assert "hardware: 我们的 a2.yaml\n" in ask(address, "download", values=values, options={"kind": "scenario"})["text"]


def test_a_taken_port_is_explained(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = cli("ui", "--no-browser", "--port", taken.getsockname()[1])
    assert run.status == 2 and "--port" in run.err and "choose another" in run.err


def test_a_cancelled_task_frees_its_worker_and_one_past_its_limit_is_ended(small, tmp_path, monkeypatch):
    def call(values=small, /, **options):
        return Call(Request(values=values, options=options), Files(tmp_path))

    others = set(multiprocessing.active_children())
    monkeypatch.setattr(workers, "GRACE_S", 30)
    pool = workers.Workers(1, (tasks.TASKS["estimate"], call()))
    (process,) = set(multiprocessing.active_children()) - others
    sweep = call(key="training.global_batch", values=", ".join(str(64 * n) for n in range(1, 41)))
    seen = []
    for message in pool.run(tasks.TASKS["sweep"], sweep, lambda: bool(seen)):
        seen.append(message)
    assert seen[0] == {"progress": [0, 40]} and "html" not in seen[-1]
    *_, reply = pool.run(tasks.TASKS["estimate"], call(), lambda: False)
    assert "headlines" in reply["html"] and process.is_alive()

    monkeypatch.setattr(workers, "GRACE_S", 0)
    monkeypatch.setattr(tasks, "LIVE_LIMIT_S", 0)
    *_, reply = pool.run(tasks.TASKS["estimate"], call(small | {"training.global_batch": "32768"}), lambda: False)
    assert "over the limit" in reply["problems"][0]["message"] and not process.is_alive()
