"""Reading the search folders of format 1, which release 0.1.0 wrote.

Such a folder identifies its search only by digests, and has no summary.json. The names and defaults in this file are
those of that release, and must not follow later changes.
"""

import base64
import csv
import hashlib
import html
import io
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pangusim.io.documents import read_document
from pangusim.io.files import read_text
from pangusim.search.folder import (
    MAX_RESULTS_BYTES,
    REPORT,
    SCENARIO,
    SPEED_KEYS,
    STUDY,
    TABLE,
    Manifest,
    Record,
    Row,
    Summary,
)
from pangusim.search.identity import HARDWARE, NOT_THE_JOB, Differences, plain_differences
from pangusim.search.space import SearchSpace
from pangusim.spec.loading import parse_value
from pangusim.spec.profiles import profile_names

_MODEL_KEYS = set(
    """num_hidden_layers hidden_size vocab_size intermediate_size tie_word_embeddings gated_mlp sandwich_norm norm_bias
    mlp_bias lm_head_bias hc_mult num_nextn_predict_layers num_attention_heads num_key_value_heads head_dim qk_norm
    qk_norm_across_heads qkv_bias attention_out_bias attention_output_gate attention_sinks sliding_window
    swa_num_key_value_heads attention_chunk_size q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
    index_n_heads index_head_dim index_topk o_lora_rank o_groups linear_num_key_heads linear_num_value_heads
    linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim n_routed_experts num_experts_per_tok
    moe_intermediate_size n_shared_experts shared_expert_intermediate_size shared_expert_gate moe_latent_size
    expert_bias router_bias first_k_dense_replace n_group topk_group grouped_routing layer_types feed_forward_types
    caveats""".split()  # noqa: SIM905
)
_CAUSES = (
    *("matmul", "experts", "attention", "vector", "recompute", "tp", "cp", "ep", "pp", "dp"),
    *("host", "swap", "bubble", "optimizer", "placement", "stragglers"),
)
_PROFILE_OF_DIGEST = {
    "e6e91e885e74ea7f": "a100-80g",
    "e0ed2d5bee763e9d": "ascend-910b2",
    "ec0ed491b4e58e49": "ascend-910b3",
    "065631b1ee1bc09c": "ascend-910b4-64g",
    "ddc9e8b988c64b73": "ascend-950dt",
    "1148e54a43c4e936": "b200",
    "62e5d814f94fe836": "cloudmatrix384",
    "4e53a2bf96f53c82": "gb200-nvl72",
    "c2b9e53e94cff024": "h100",
    "8cccc98829be2f83": "h200",
    "fbb5d590dbd0c753": "h800",
}
_OBJECTIVE_OF_COLUMN = {"tokens_per_s": "throughput", "mfu": "mfu", "loss_gap": "loss"}
_TEXT_COLUMNS = {"plan", "layout", "reason", "model", "verdict", "cause", "Key", "Range", "Recommended"}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _laws(space: SearchSpace) -> tuple[str, ...]:
    default = ("zhao", "ludziejewski") if space.base.model.is_moe and space.reference.is_moe else ("ludziejewski",)
    return tuple(space.given.get("loss", {}).get("laws") or default)


def _digests(space: SearchSpace) -> dict[str, str]:
    """The digests that release 0.1.0 would have stored for what the user gave."""
    base = space.base
    models = [
        m.model_dump(mode="json", exclude_defaults=True, include=_MODEL_KEYS) for m in (base.model, space.reference)
    ]
    loss = space.loss.model_dump(mode="json", include={"tokens", "zhao", "ludziejewski"}) | {"laws": _laws(space)}
    limits = space.limits.model_dump(mode="json", exclude_none=True, include=set(space.given.get("limits", {})))
    job = base.model_dump(mode="json", exclude_defaults=True, exclude=NOT_THE_JOB)
    if job.get("software", {}).get("framework") == "any":  # This was the default, so it was left out.
        del job["software"]["framework"]
        job = {section: keys for section, keys in job.items() if keys or section != "software"}
    return {
        "space": _digest([models, dict(space.axes), limits, space.objectives, loss]),
        "job": _digest([job, base.plan.given()]),
    }


def _ran_this_shipped_space(command: str, space: SearchSpace) -> bool:
    try:
        words = shlex.split(command)
        settings = [value.partition("=") for flag, value in pairwise(words) if flag == "--set"]
        changes = {key.strip(): parse_value(text, key) for key, _, text in settings}
    except ValueError:
        return False
    return space.is_shipped and [word.lower() for word in words[2:3]] == [space.name] and changes == space.changes


def _has_newer_defaults(space: SearchSpace) -> bool:
    """Whether a default that the digests cannot show has changed what the search does."""
    software = space.base.software
    return (
        ("framework" not in software.model_fields_set and software.framework != "any")
        or space.loss.laws != _laws(space)
        or any(bounds and name not in space.given.get("limits", {}) for name, bounds in space.limits)
    )


def differences(manifest: Manifest, space: SearchSpace, wanted: Mapping[str, Any]) -> Differences:
    """Compare a folder of format 1 with the search of `space`, whose identity is `wanted`."""
    stored = manifest.identity
    found = plain_differences(stored, wanted)
    differing = [part for part, digest in _digests(space).items() if stored.get(part) != digest]
    (found.outdated if _ran_this_shipped_space(manifest.command, space) else found.chosen).extend(differing)
    if _has_newer_defaults(space):
        found.outdated.append("defaults")

    cluster, hardware = space.base.cluster, space.base.hardware
    if stored.get(HARDWARE) != _digest(hardware.model_dump(mode="json", exclude={"name", "description"})):
        old_name = _PROFILE_OF_DIGEST.get(str(stored.get(HARDWARE)))
        adjusted = cluster.model_dump(include={"scale", "network"}, exclude_defaults=True)
        # The digest of a user's own or adjusted profile does not tell who changed it. Scoring again loses nothing.
        can_tell = old_name or (cluster.hardware in profile_names() and not adjusted)
        (found.chosen if can_tell and old_name != cluster.hardware else found.outdated).append(HARDWARE)
    return found


def _cell(column: str, text: str) -> object:
    if not text or column in _TEXT_COLUMNS:
        return text or None
    return json.loads(text.lower())  # A number, True or False.


def _rows(text: str, columns: Sequence[str] = ()) -> list[Row]:
    rows = csv.DictReader(io.StringIO(text))
    return [{key: _cell(key, row[key]) for key in columns or filter(None, row)} for row in rows if any(row.values())]


def _sentences(pattern: str, page: str) -> list[str]:
    found = (re.sub(r"</?code>", "`", text).replace("\u00a0", " ") for text in re.findall(pattern, page))
    return [html.unescape(text) for text in found]


def _between(start: str, end: str, page: str) -> str:
    return page.partition(start)[2].partition(end)[0]


def _add_figures_of_page(output: dict[str, Any], page: str) -> None:
    """Add to `output` the figures that were stored only in the tables that the page offers for download."""
    links = re.findall(r'download="([\w-]+)\.csv" href="data:text/csv;base64,([^"]*)"', page)
    tables = {name: base64.b64decode(text).decode("utf-8-sig") for name, text in links}
    best, estimate = output["recommended"], output["recommended"]["estimate"]

    times = dict(zip(_CAUSES, _rows(tables["time"]), strict=True))
    estimate["breakdown_s"] = {cause: row["time_s"] for cause, row in times.items()}
    estimate["hidden_s"] = {cause: row["hidden_s"] for cause, row in times.items() if row["hidden_s"] is not None}
    estimate["stages"] = _rows(tables["stages"])

    models = _rows(tables["landmarks"], ["model", "loss_gap", "step_time_low_s", "step_time_high_s", *SPEED_KEYS])
    for row in models:
        speeds = {key: row[key] for key in SPEED_KEYS}
        speeds["step_time_range_s"] = [row["step_time_low_s"], row["step_time_high_s"]]
        if row["model"] == "Recommended":
            estimate["step_time_range_s"] = speeds["step_time_range_s"]
        elif row["model"] == "Recommended, launchable today":
            best["launchable"] = speeds
        else:
            fitting = speeds if row["tokens_per_s"] else None
            output["landmarks"].append({"name": row["model"], "loss_gap": row["loss_gap"], "estimate": fitting})
    finalists = _rows(tables.get("plans", ""), ["trial", "verdict"])
    best["too_close_to_call"] = [row["trial"] for row in finalists if row["verdict"] == "too close to call"]
    output["warnings"] = _sentences(r"<b>Warning:</b> (.*)</p>", page)


def _name_and_objectives(folder: Path) -> tuple[str, list[str]]:
    if not (folder / STUDY).exists():
        return folder.resolve().name, ["throughput", "loss"]
    created, named = map(json.loads, read_text(folder / STUDY, MAX_RESULTS_BYTES).split("\n", 2)[:2])
    return created["study_name"], [_OBJECTIVE_OF_COLUMN[key] for key in named["system_attr"]["study:metric_names"]]


def read_summary(folder: Path, records: Sequence[Record]) -> Summary:
    """Put together the summary of a finished folder from its table, scenario, study and page.

    Only the table is required. A damaged file raises ValueError, LookupError or TypeError.
    """
    trials = _rows(read_text(folder / TABLE, MAX_RESULTS_BYTES))
    columns = list(trials[0])
    varied = list(records[0].values) if records else columns[1 : columns.index("total_params")]
    scores = {(frozenset(r.values.items()), r.refined): r.score.model_dump(exclude={"reason"}) for r in records}

    def as_json(row: Row) -> dict[str, Any]:
        values = {key: row[key] for key in varied}
        return {
            "trial": row["trial"],
            "values": values,
            **{key: row[key] for key in ("total_params", "active_params", "loss_gap")},
            "losses": {law: row[f"loss_{law}"] for law in ("zhao", "ludziejewski") if f"loss_{law}" in row},
            # The table rounds to ten digits and abbreviates the plan, so the record is preferred.
            **scores.get((frozenset(values.items()), row["refined"]), {key: row[key] for key in SPEED_KEYS}),
        }

    name, objectives = _name_and_objectives(folder)
    first = "mfu" if objectives[0] == "mfu" else "tokens_per_s"
    [best] = [as_json(row) for row in trials if row["recommended"]]
    output: dict[str, Any] = {
        "evaluated": len(trials),
        "reused": None,
        "recommended": {
            "scenario": read_document(folder / SCENARIO).data if (folder / SCENARIO).exists() else None,
            "estimate": {key: best.get(key) for key in (*SPEED_KEYS, "plan")},
            **{key: best[key] for key in ("trial", "values", "loss_gap")},
        },
        "pareto": sorted((as_json(row) for row in trials if row["pareto"]), key=lambda point: -point[first]),
        "landmarks": [],
        "warnings": [],
    }
    page = read_text(folder / REPORT, MAX_RESULTS_BYTES) if (folder / REPORT).exists() else ""
    if 'download="time.csv"' in page:  # Otherwise the page has since been written again, or removed.
        _add_figures_of_page(output, page)
    return Summary(
        name=name,
        objectives=objectives,
        answer=_sentences(r"<p>(.*)</p>", _between('<div class="answer">', "</div>", page)),
        assumptions=_sentences(r"<li>(.*)</li>", _between('<ul class="assumptions">', "</ul>", page)),
        output=output,
        trials=trials,
    )
