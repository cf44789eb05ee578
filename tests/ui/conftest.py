import pytest
from chromium import served
from support import ROOT


@pytest.fixture(scope="session")
def address():
    """One real server for all tests, with a stored search open."""
    with served(ROOT / "tests" / "data" / "stored" / "search" / "finished") as url:
        yield url


@pytest.fixture
def small():
    """The fields of a job that plans in a moment."""
    return {
        "model": "deepseek-v2-lite",
        "cluster.hardware": "ascend-910b2",
        "cluster.devices": "16",
        "cluster.price": "2",
        "training.seq_len": "4096",
        "training.global_batch": "64",
        "tokens": "100B",
        "plan.pp": "2",
        "plan.ep": "8",
        "plan.recompute": "full",
    }
