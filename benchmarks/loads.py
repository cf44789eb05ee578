"""The time and memory to read the largest load files that are allowed: python benchmarks/loads.py [FORM...]"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pangusim.experts.load_tables import MAX_VALUES
from pangusim.io.tables import MAX_TABLE_BYTES

LAYERS, EXPERTS = 58, 256
READ = """
import re, sys, time
from pangusim.experts.loads import read_loads
counts = read_loads(sys.argv[1]).counts
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{counts.size:>12,} counts {time.process_time():5.1f} CPU s {peak_kib * 1024 / 1e6:5.0f} MB")
"""


def record(step: int) -> list[list[int]]:
    return np.random.default_rng(step).integers(1, 2000, (LAYERS, EXPERTS)).tolist()


def long_step(step: int) -> str:
    return "".join(f"{step},{i},{e},{count}\n" for i, layer in enumerate(record(step)) for e, count in enumerate(layer))


def wide_step(step: int) -> str:
    return "".join(f"{step},layer_{i},{','.join(map(str, layer))}\n" for i, layer in enumerate(record(step)))


TEXT_FORMS = {
    "long": ("step,layer_id,expert_id,count\n", long_step, ""),
    "wide": (f"step,layer,{','.join(f'e{e}' for e in range(EXPERTS))}\n", wide_step, ""),
    "json": ("[", lambda step: ("," if step else "") + str(record(step)).replace(" ", ""), "]"),
}


def write(form: str, path: Path) -> None:
    with path.open("wb") as file:
        if form == "npy":
            np.save(file, np.ones((MAX_VALUES // (LAYERS * EXPERTS), LAYERS, EXPERTS), np.int64))
            return
        start, text_of, end = TEXT_FORMS[form]
        file.write(start.encode())
        for text in map(text_of, itertools.count()):
            if file.tell() + len(text) + len(end) > MAX_TABLE_BYTES:
                break
            file.write(text.encode())
        file.write(end.encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for form in sys.argv[1:] or [*TEXT_FORMS, "npy"]:
            write(form, path := Path(folder, "loads"))
            print(f"{form:5}{path.stat().st_size / 2**20:5.0f} MiB", end="", flush=True)
            subprocess.run([sys.executable, "-c", READ, path], check=True)
