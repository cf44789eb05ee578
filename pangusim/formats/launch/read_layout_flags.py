"""The pipeline's layout, from any of the flags that divide a model's layers among stages."""

import re
from itertools import accumulate, pairwise

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.layer_patterns import MAX_PADDED_LAYERS, layout_of, split_evenly
from pangusim.formats.launch.read_model_flags import hybrid_stages, noop_layers
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.layout import parse_layout
from pangusim.spec.model import MAX_LAYERS

LAYOUT = "pipeline-model-parallel-layout"
PER_CHUNK = "num-layers-per-virtual-pipeline-stage"
ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_ACCOUNTS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
_TABLE = "pipeline-num-transformer-layers"


def _table(flags: Flags) -> list[int]:
    """The layers of each chunk of each rank in turn. `*2` after a rank's list repeats it."""
    text = flags.text(_TABLE, whole=True).replace(" ", "")
    if not re.fullmatch(r"[\d,\[\]*]*", text, re.ASCII) or re.search(r"\d{5}|(?<!\])\*|\]\]\*|\*(?!\d)", text):
        raise flags.fault(_TABLE, "is not a table like [[2,3],[3,4]*2,[4,1]]")
    ranks = [(re.findall(r"\d+", row), int(times or 1)) for row, times in re.findall(r"\[([\d,]*)\](?:\*(\d+))?", text)]
    if sum(len(row) * times for row, times in ranks) > MAX_PADDED_LAYERS:
        raise flags.fault(_TABLE, f"has more than {MAX_PADDED_LAYERS:,} chunks")
    return [int(count) for row, times in ranks for count in row * times]


def _hybrid_counts(flags: Flags) -> list[int]:
    """The layers of each stage, if a hybrid model's pattern marks the stages."""
    stages = hybrid_stages(flags)
    return [len(stage) for stage in stages] if len(stages) > 1 else []


def _given_stages(flags: Flags) -> tuple[str, ...]:
    try:
        return parse_layout(flags.text(LAYOUT)) if flags.on(LAYOUT) else ()
    except ValueError as error:
        raise flags.fault(LAYOUT, str(error)) from None


def _padded_layers(flags: Flags, draft: Draft) -> int:
    """Layers and no-op layers, with the embedding and the loss where they take a layer's place."""
    layers = draft.size("model.num_hidden_layers", most=MAX_LAYERS)
    return layers + len(noop_layers(flags)) + sum(map(flags.on, _ACCOUNTS))


def _pp(draft: Draft) -> int:
    return draft.size("plan.pp", most=1024)


def read_vpp(flags: Flags, draft: Draft) -> int:
    """The virtual stages on each pipeline rank."""
    per_chunk, chunks = flags.count(PER_CHUNK), flags.count("num-virtual-stages-per-pipeline-rank")
    listed, pp = len(_given_stages(flags)) or len(_table(flags)) or len(_hybrid_counts(flags)), _pp(draft)
    if pp == 1 or draft.get("plan.schedule") != "1f1b":
        return 1
    if listed or chunks or not per_chunk:
        return listed // pp or chunks or 1
    vpp, rest = divmod(layers := _padded_layers(flags, draft), pp * per_chunk)
    if rest:
        raise flags.fault(PER_CHUNK, f"{per_chunk} does not divide {layers} layers over {pp} ranks")
    return vpp


def _layers_by_rank(flags: Flags, layers: int, pp: int) -> list[int]:
    listed, ends = flags.integers("num-layer-list"), [flags.count(name) for name in ENDS]
    if pp == 1:
        return [layers]
    if listed and not noop_layers(flags):
        if len(listed) != pp or sum(listed) != layers:
            raise flags.fault("num-layer-list", f"must split {layers} layers over {pp} ranks")
        return listed
    first, last = ([] if count is None else [count] for count in ends)
    middle = pp - len(first + last)
    return first + (split_evenly(layers - sum(first + last), middle) if middle else []) + last


def _layers_by_stage(flags: Flags, draft: Draft) -> list[int]:
    pp, layers, schedule = _pp(draft), _padded_layers(flags, draft), str(draft.get("plan.schedule")).lower()
    chunks = SCHEDULES[schedule].stages(pp, draft.size("plan.vpp", most=256)) // pp
    if counts := _hybrid_counts(flags):
        return counts
    if table := _table(flags):  # [rank][chunk]
        if len(table) != pp * chunks:
            raise flags.fault(_TABLE, f"needs {pp} lists of {chunks}")
        return [count for chunk in range(chunks) for count in table[chunk::chunks]]
    ranks = _layers_by_rank(flags, layers, pp)
    if any(count % chunks for count in ranks):
        raise Unknown(f"{layers} layers do not split evenly over {pp} ranks of {chunks} chunks")
    return [count // chunks for count in ranks] * chunks


def read_layout(flags: Flags, draft: Draft) -> str:
    """The layout string that the flags amount to, without any no-op layers."""
    if _given_stages(flags):
        return flags.text(LAYOUT)
    layers, empty = _layers_by_stage(flags, draft), noop_layers(flags)
    layers[0] -= flags.on(_ACCOUNTS[0])
    layers[-1] -= flags.on(_ACCOUNTS[1])
    edges = pairwise(accumulate(layers, initial=0))
    counts = [end - start - sum(start <= index < end for index in empty) for start, end in edges]
    return layout_of(counts, draft.size("model.num_nextn_predict_layers", 0, most=16))
