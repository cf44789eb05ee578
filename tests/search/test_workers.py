"""Real processes, really killed. Each search has to end as the uninterrupted one did."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from pangusim.errors import InputError
from pangusim.search.folder import read_results
from pangusim.search.grid import Grid
from pangusim.search.scoring import score_trials
from pangusim.search.space import load_space
from pangusim.search.workers import open_pool
from pangusim.step import COST_MODEL_VERSION

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def wait_until(condition, timeout_s=120):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.002)


def stored(folder):
    path = folder / "results.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ctrl_c", [False, True], ids=["kill -9", "Ctrl-C"])
def test_a_stopped_search_leaves_no_workers_and_resumes(search, finished, tiny, outcome, ctrl_c):
    options = ["--out", search.folder, "--trials", finished.trials, "--jobs", 2]
    with subprocess.Popen(
        [sys.executable, "-m", "pangusim", "search", tiny, *map(str, options)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            wait_until(lambda: stored(search.folder) >= 18 or process.poll() is not None)
            workers = psutil.Process(process.pid).children(recursive=True)
            if ctrl_c:
                os.killpg(process.pid, signal.SIGINT)
                _, said = process.communicate(timeout=60)
                assert (process.returncode, "resume" in said, "Traceback" in said) == (130, True, False)
        finally:
            process.kill()
    assert len(workers) >= 2
    wait_until(lambda: all(map(gone, workers)), timeout_s=30)

    saved = sum(not record.refined for record in read_results(search.folder)[0])
    assert not (search.folder / "trials.csv").exists()
    assert search("--trials", finished.trials, "--json").json() == finished.json | {"reused": saved}
    assert outcome(search.folder) == finished.outcome


def test_tasks_lost_with_a_local_worker_run_again(tmp_path):
    def square(number):
        if number == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2, os.environ["OPENBLAS_NUM_THREADS"]

    with open_pool(2, None) as pool:
        found = sorted(pool.run((number, partial(square, number)) for number in range(10)))
        assert found == [(number, (number**2, "1")) for number in range(10)]
        pids = {pid for _ in range(3) for _, pid in pool.run(enumerate([os.getpid] * 4))}
        assert len(pids) <= 2
        with pytest.raises(InputError, match="workers keep dying"):
            list(pool.run([(0, partial(os._exit, 1))]))


@pytest.fixture
def cluster():
    with pytest.importorskip("distributed").LocalCluster(
        host="127.0.0.1",
        protocol="tcp",
        processes=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        n_workers=2,
        threads_per_worker=1,
    ) as started:
        yield started


def search_while(search, cluster, trials, mishap):
    """The search's outcome, and how many trials were stored when `mishap` struck."""

    def strike():
        wait_until(lambda: stored(search.folder) >= 8)
        count = stored(search.folder)
        mishap()
        return count

    with ThreadPoolExecutor(1) as thread:
        struck = thread.submit(strike)
        return search("--trials", trials, "--scheduler", cluster.scheduler_address, "--json"), struck.result()


def test_dask_with_a_worker_killed_part_way(search, finished, outcome, cluster):
    kill = partial(os.kill, cluster.workers[0].pid, signal.SIGKILL)
    done, stored_at_the_kill = search_while(search, cluster, finished.trials, kill)
    assert stored_at_the_kill < finished.trials
    assert done.json() == finished.json
    assert outcome(search.folder) == finished.outcome


def test_losing_the_scheduler_ends_with_a_message(search, cluster):
    done, _ = search_while(search, cluster, 1000, cluster.close)
    assert (done.status, "run the same command to resume" in done.err) == (2, True)


def test_a_bad_scheduler_address_is_an_input_error(search):
    pytest.importorskip("distributed")
    done = search("--scheduler", "nonsense://127.0.0.1")
    assert (done.status, "tcp://HOST:8786" in done.err) == (2, True)


def test_a_worker_with_another_cost_model_refuses(tiny):
    with pytest.raises(InputError, match="same pangusim on every machine"):
        score_trials(Grid(load_space(tiny)), COST_MODEL_VERSION + 1, [])
