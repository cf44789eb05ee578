"""The CPU time of a serving estimate and of a search for the best deployment. Run `python benchmarks/serving.py`."""

import time
from statistics import median

from pangusim.serving.estimate import estimate_serving
from pangusim.serving.measurements import published_measurements
from pangusim.serving.scenario import ServingScenario, load_serving

REPEATS = 5
SEARCHES = [
    ("deepseek-v3", "cloudmatrix384", 128, {"tpot_ms": 50, "ttft_ms": 3000}),
    ("deepseek-v3", "h800", 144, {}),
    ("pangu-ultra-moe-718b", "ascend-910b2", 6144, {"tpot_ms": 100}),
    ("qwen3-next-80b-a3b", "cloudmatrix384", 16, {"tpot_ms": 30}),
    ("llama-3.1-70b", "h200", 8, {"tpot_ms": 20}),
]


def cpu_ms(scenario: ServingScenario) -> float:
    """The median CPU time of `estimate_serving` on a scenario that is already loaded."""
    times_s = []
    for _ in range(REPEATS):
        start = time.process_time()
        estimate_serving(scenario)
        times_s.append(time.process_time() - start)
    return 1e3 * median(times_s)


def main() -> None:
    """Print the times."""
    cases_ms = [cpu_ms(row.scenario) for row in published_measurements() if row.scored]
    print(f"one case: median {median(cases_ms):.1f} ms, slowest {max(cases_ms):.1f} ms of {len(cases_ms)}")
    for model, hardware, devices, limits in SEARCHES:
        serving = {"input_len": 4096, "output_len": 1024, "weights": "int8", **limits}
        scenario = load_serving(
            {"model": model, "cluster": {"hardware": hardware, "devices": devices}, "serving": serving}
        )
        print(f"best prefill and decode of {model} on {devices} x {hardware}: {cpu_ms(scenario):.1f} ms")


if __name__ == "__main__":
    main()
