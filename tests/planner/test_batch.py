import multiprocessing

import pytest

from pangusim import InputError, load_scenario, plan_capacity
from pangusim.planner import batch


def test_the_answer_does_not_depend_on_the_workers(job, monkeypatch):
    path, workers = job({"tp": 1, "ep": 8}), set()
    alone = plan_capacity(path, "1T", deadline="30d", jobs=1).to_dict()
    monkeypatch.setattr(batch, "WORKER_START_S", 0)

    def watch(done, total):
        workers.update(multiprocessing.active_children())

    assert plan_capacity(path, "1T", deadline="30d", jobs=2, progress=watch).to_dict() == alone
    assert len(workers) >= 2 and not any(worker.is_alive() for worker in workers)


def test_a_small_job_starts_no_worker_and_tells_a_fixed_key_from_a_free_one(job, monkeypatch):
    monkeypatch.setattr(batch, "local_pool", None)
    free = load_scenario(job({"pp": 2, "ep": 8, "tp": 1})).freed("overlap")
    fixed = load_scenario(free, {"plan.overlap": free.plan.overlap})
    with batch.open_planner(jobs=8) as planner:
        first, second, again = planner.plan([free, fixed, free])
    assert first is again and first is not second


def test_jobs_must_be_a_count(job):
    with pytest.raises(InputError, match="jobs: 0 is out of range"):
        plan_capacity(job(), "1T", jobs=0)
