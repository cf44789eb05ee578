"""How long the live page takes from an edit of Pangu Ultra MoE to its painted results. It needs Chromium.

python benchmarks/ui.py [--screenshot docs/images/ui.png]
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from chromium import launched, served

EDITS = {
    "plan.micro_batch": (1, 4, 2),
    "plan.ep": (16, 64, 32),
    "plan.tp": (4, 8),
    "training.seq_len": (8192, 2048, 4096),
    "training.global_batch": (3072, 12288, 6144),
    "cluster.devices": (3072, 12288, 6144),
    "model.hidden_size": (7168, 8192, 7680),
}
TIME_ONE_EDIT = """async ([key, value]) => {
    await new Promise(done => setTimeout(done, 200));  // as fast as a person types
    const input = document.getElementById(`field-${key}`), start = performance.now();
    input.value = value;
    input.dispatchEvent(new Event("input", {bubbles: true}));
    await new Promise(done => new MutationObserver(() => document.body.matches(".is-waiting") || done())
        .observe(document.body, {attributes: true}));
    await new Promise(painted => requestAnimationFrame(() => setTimeout(painted)));
    if (document.body.matches(".is-stale")) throw new Error(`${key} ${value} has no estimate`);
    const request = performance.getEntriesByType("resource").findLast(entry => entry.name.endsWith("/estimate"));
    return [performance.now() - start, request.duration];
}"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", help="Also save a picture of the page here.")
    screenshot = parser.parse_args().screenshot
    with served() as address, launched() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 1480})  # every chart is in view
        page.goto(address)
        page.wait_for_selector("#suggestions .caption", timeout=120_000)
        times_ms = [page.evaluate(TIME_ONE_EDIT, [key, value]) for key, values in EDITS.items() for value in values]
        for name, of_edits in zip(("edit to paint", "of which the request"), zip(*times_ms, strict=True), strict=True):
            median, slowest = statistics.median(of_edits), max(of_edits)
            print(f"{name}: median {median:.0f} ms, slowest {slowest:.0f} ms, of {len(of_edits)} edits")
        print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        if screenshot:
            page.goto("about:blank")
            page.goto(address)
            page.wait_for_selector("#suggestions .caption")
            page.screenshot(path=screenshot)


if __name__ == "__main__":
    main()
