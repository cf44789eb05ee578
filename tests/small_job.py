"""The `job` fixture, for the tests of commands that plan many scenarios."""

import json

import pytest

MODEL = {
    "num_hidden_layers": 6,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "vocab_size": 32000,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 2048,
}
NARROW = {"cp": 1, "etp": 1, "micro_batch": 1, "schedule": "1f1b", "vpp": 1, "zero": 1, "swap": []}
NARROW |= {"dispatcher": "alltoall", "placement": "static", "overlap": ["dp"], "recompute": "none"}


@pytest.fixture
def job(tmp_path):
    """Writes a small scenario. Only tp, pp and ep are left to search, which keeps the tests quick."""

    def write(plan=(), **sections):
        path = tmp_path / "job.json"
        scenario = {
            "model": MODEL,
            "cluster": {"hardware": "ascend-910b2", "devices": 16},
            "training": {"seq_len": 2048, "global_batch": 64},
            "plan": NARROW | dict(plan),
        }
        path.write_text(json.dumps(scenario | sections))
        return path

    return write
