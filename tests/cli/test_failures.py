"""Trouble around a command never gives a traceback, or the status 1 that means infeasible."""

import os
import subprocess
import sys

import pytest
from support import DATA, ROOT

import pangusim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /dev/full")


def shell(line, **variables):
    command = ["bash", "-o", "pipefail", "-c", line.replace("pangusim", f"{sys.executable} -m pangusim")]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def test_a_closed_pipe_is_no_error():
    run = shell("pangusim hardware h100 | true")
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(("redirection", "cause"), [("> /dev/full", "No space left"), (">&-", "it is closed")])
def test_output_that_cannot_be_written_is_an_error(redirection, cause):
    run = shell(f"pangusim hardware h100 {redirection}")
    assert run.returncode == 2
    assert run.stderr.startswith(f"error: the standard output cannot be written ({cause}")


def test_ctrl_c_during_the_imports_ends_quietly():
    script = (
        "import os, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.addaudithook(lambda event, a: event == 'import' and a[0] == 'typer' and os.kill(os.getpid(), 2))\n"
        "from pangusim.cli import main\n"
        "main(['hardware'])"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (130, "")


def test_a_damaged_numba_cache_is_compiled_again(tmp_path):
    line = "pangusim plan examples/small-moe.yaml --top 1 --set plan.pp=2 --set plan.tp=1 --set plan.ep=8"
    first = shell(line, NUMBA_CACHE_DIR=str(tmp_path))
    indexes = list(tmp_path.rglob("*.nbi"))
    assert (first.returncode, bool(indexes)) == (0, True)
    for index in indexes:
        index.write_bytes(b"")
    second = shell(f"ulimit -f 8; {line}", NUMBA_CACHE_DIR=str(tmp_path))
    assert (second.returncode, second.stderr) == (0, first.stderr)


def test_dropping_tokens_is_no_imbalance(cli):
    routing = cli("estimate", DATA / "awkward" / "capacity-half.yaml", "--json").json()["routing"]
    assert (routing["imbalance"], routing["imbalance_s"]) == (1, 0)


def test_an_exhaustive_search_reports_progress_while_it_counts(tmp_path):
    space = {
        "model": "deepseek-v2-lite",
        "vary": {"hidden_size": {"min": 1024, "max": 8192, "step": 128}, "n_routed_experts": {"min": 16, "max": 512}},
        "cluster": {"hardware": "ascend-910b2", "devices": 32},
        "training": {"seq_len": 4096, "global_batch": 256},
    }

    def cancel(done, total):
        raise pangusim.Cancelled(done, total)

    with pytest.raises(pangusim.Cancelled) as stop:
        pangusim.search_architectures(space, tmp_path, sampler="exhaustive", progress=cancel)
    assert stop.value.args == (0, 57 * 497)
