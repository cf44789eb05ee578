"""A case file: one fabric and one demand matrix, in packets."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.io import units
from pangusim.io.documents import MAX_DOCUMENT_BYTES, Document, read_document
from pangusim.io.files import read_text
from pangusim.io.json_text import NotJson, parse_json
from pangusim.network.fabric import CongestionControl, Fabric, Flows, Overflow
from pangusim.network.ports import HEADER_BYTES, PAYLOAD_BYTES
from pangusim.network.simulation import MAX_FLOWS, MAX_HOSTS, Exchange, simulate, simulate_demand
from pangusim.spec.fields import Count, Factor, NonNegative, Size, Spec, choice, validate
from pangusim.spec.hardware import FlowScheduler, LoadBalancing

MAX_CASE_BYTES = 64 * 2**20
MAX_PACKETS = 1e12
SPRAY_IMBALANCE = 0.5
"""The share of a blind hash's imbalance that is left once senders avoid congested paths (fitted to htsim)."""


def _table(value: object, columns: int | None, example: str) -> Floats:
    """A checked array from rows of `columns` whole numbers. If `columns` is None, the array must be square."""
    if not isinstance(value, list) or not all(isinstance(row, list) for row in value):
        raise InputError(Problem("is not a list of rows", f"write it as {example}"))
    width = columns or len(value)
    for index, row in enumerate(value):
        if len(row) != width:
            raise InputError(Problem(f"row {index} has {len(row)} values", f"give each row {width}, as in {example}"))
        if not set(map(type, row)) <= {int, float} or not max(map(abs, row)) <= MAX_PACKETS:
            raise InputError(
                Problem(f"row {index} holds a value that is not a number up to 1e12", "write plain numbers")
            )
    table = np.array(value, dtype=np.float64).reshape(len(value), width)
    if len(broken := np.argwhere(table != np.floor(table))):
        raise InputError(Problem(f"row {broken[0, 0]} holds {table[tuple(broken[0])]:g}", "use whole numbers"))
    return table


def _as_lists(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _demand(value: object) -> Floats:
    value = _as_lists(value)
    if isinstance(value, list) and not 2 <= len(value) <= MAX_HOSTS:
        raise InputError(Problem(f"has {len(value):,} rows", f"give one for each host, from 2 to {MAX_HOSTS:,}"))
    demand = _table(value, None, "[[0, 16], [16, 0]]")
    if len(negative := np.argwhere(demand < 0)):
        raise InputError(Problem(f"row {negative[0, 0]} holds a negative count", "use 0 for no traffic"))
    np.fill_diagonal(demand, 0)
    return demand


def _flows(value: object) -> Floats | None:
    return None if value is None else _table(_as_lists(value), 4, "[[source, destination, packets, spine]]")


def _buffer(value: object) -> float:
    """Bytes, with or without a unit."""
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    return units.parse_bytes(value) if has_unit else units.parse_number(value)


Gbps = Annotated[Factor, Field(ge=0.001)]


class Case(Spec):
    """A leaf-spine fabric and the packets that each host sends to each other. docs/fabric.md describes the keys."""

    hosts_per_leaf: Size = Field(examples=[8])
    spines: Annotated[Size, Field(le=256)] = Field(examples=[8])
    link_gbps: Gbps = Field(examples=[400])
    host_gbps: tuple[Gbps, ...] | None = None
    """The rate of each host's port, where they differ from `link_gbps`."""
    hop_latency_us: NonNegative = 1.0
    payload_bytes: Size = PAYLOAD_BYTES
    header_bytes: Count = HEADER_BYTES
    buffer_bytes: Annotated[float, BeforeValidator(_buffer), Field(ge=0)] | None = None
    on_overflow: Annotated[Overflow, choice(Overflow)] = "trim"
    congestion_control: Annotated[CongestionControl, choice(CongestionControl)] = "nscc"
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)] = "round_robin"
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)] = "spray"
    qps: Annotated[Size, Field(le=4096)] = 1
    demand_packets: Annotated[Floats, PlainValidator(_demand)] = Field(examples=["[[0, 16], [16, 0]]"])
    """The packets that host i sends to host j, as [hosts, hosts]."""
    flows: Annotated[Floats | None, PlainValidator(_flows)] = None
    """Fixed ECMP paths, as [flows, 4]: the source, destination, packets and spine of each queue pair."""

    @property
    def hosts(self) -> int:
        """The number of hosts."""
        return len(self.demand_packets)

    @property
    def fabric(self) -> Fabric:
        """The case's fabric, in bytes and seconds."""
        rate = self.link_gbps * 1e9 / 8
        hop_s, packet_s = self.hop_latency_us * 1e-6, (self.payload_bytes + self.header_bytes) / rate
        return Fabric(
            port_rates=np.array(self.host_gbps or [self.link_gbps] * self.hosts) * 1e9 / 8,
            leaves=np.arange(self.hosts) // self.hosts_per_leaf,
            spines=self.spines,
            uplink_rate=rate,
            # Each switch takes in a whole packet before it sends it on.
            latency_s=4 * hop_s + 3 * packet_s,
            leaf_latency_s=2 * hop_s + packet_s,
            buffer_bytes=math.inf if self.buffer_bytes is None else self.buffer_bytes,
            load_balancing=self.load_balancing,
            spray_imbalance=SPRAY_IMBALANCE,
            scheduler=self.scheduler,
            congestion_control=self.congestion_control,
            on_overflow=self.on_overflow,
            payload_bytes=self.payload_bytes,
            header_bytes=self.header_bytes,
        )

    @property
    def queue_pairs(self) -> Indices:
        """The queue pairs of each connection, as [hosts, hosts]. A connection has no more than it has packets."""
        return np.minimum(self.demand_packets, self.qps if self.load_balancing == "ecmp" else 1).astype(np.intp)

    def simulate(self) -> Exchange:
        """Simulate the given flows or, if there are none, the demand matrix."""
        if self.flows is None:
            return simulate_demand(self.fabric, self.demand_packets * self.payload_bytes, self.queue_pairs)
        source, destination, packets, spine = self.flows.T.astype(np.intp)
        sent = (packets > 0) & (source != destination)
        payload_bytes = packets[sent].astype(float) * self.payload_bytes
        return simulate(self.fabric, Flows(source[sent], destination[sent], payload_bytes, spine[sent]))

    def warnings(self) -> Iterator[str]:
        """A sentence for each key that the given flows contradict or override."""
        if self.flows is None:
            return
        source, destination, packets, _ = self.flows.T.astype(np.intp)
        connection, packets = source * self.hosts + destination, packets * (source != destination)
        if np.any(np.bincount(connection, packets, self.hosts**2) != self.demand_packets.ravel()):
            yield "flows do not add up to demand_packets; the flows are what was simulated"
        if self.load_balancing == "spray":
            yield "the spines in flows are ignored under spray; set load_balancing: ecmp to use them"
        elif np.any(np.bincount(connection, packets > 0, self.hosts**2) != self.queue_pairs.ravel()):
            yield "flows fix the queue pairs, so qps has no effect; remove flows to have them drawn"


def _problems(case: Case, document: Document) -> Iterator[Problem]:
    """The faults that show only when two keys are compared."""
    if case.host_gbps is not None and len(case.host_gbps) != case.hosts:
        remedy = f"give one for each of the {case.hosts} hosts"
        yield document.problem(("host_gbps",), f"has {len(case.host_gbps)} rates", remedy)
    count = case.queue_pairs.sum() if case.flows is None else len(case.flows)
    if count > MAX_FLOWS:
        key = "qps" if case.flows is None else "flows"
        message = f"makes {count:,} flows, over the limit of {MAX_FLOWS:,}"
        yield document.problem((key,), message, "use fewer queue pairs or hosts")
    if case.flows is None:
        return
    source, destination, packets, spine = case.flows.T
    ends = np.column_stack([source, destination])
    crosses = np.ptp(ends // case.hosts_per_leaf, axis=1) > 0
    for wrong, message, remedy in [
        (((ends < 0) | (ends >= case.hosts)).any(axis=1), "names no host", f"use 0 to {case.hosts - 1}"),
        (packets < 0, "has a negative count of packets", "use 0 or more"),
        (
            (case.load_balancing == "ecmp") & crosses & ((spine < 0) | (spine >= case.spines)),
            "leaves its leaf but names no spine",
            f"use 0 to {case.spines - 1}",
        ),
    ]:
        if wrong.any():
            yield document.problem(("flows", int(np.argmax(wrong))), message, remedy)


def load_case(document: Document) -> Case:
    """The checked case that `document` holds. Raises InputError with every problem found."""
    try:
        case = validate(Case, document.data, document)
    except InputError as error:
        raise InputError(*document.problems, *error.problems) from None
    if problems := [*document.problems, *_problems(case, document)]:
        raise InputError(*problems)
    return case


def _read_json(path: Path) -> Document | None:
    """The mapping in a JSON file, or None to try YAML, whose reader is too slow for a large demand matrix."""
    text = read_text(path, MAX_CASE_BYTES)
    try:
        data = parse_json(text, str(path), "check the brackets")
    except NotJson:
        if not text.lstrip().startswith("{"):
            return None
        if second := re.search(r"\}\s*\{", text):
            line = text.count("\n", 0, second.end()) + 1
            problem = Problem("a second case starts here", "keep one in each file", place=f"{path}:{line}")
            raise InputError(problem) from None
        if len(text) > MAX_DOCUMENT_BYTES // 4:
            raise
        return None
    return Document(data, str(path), path.parent) if isinstance(data, dict) else None


def case_in(document: Document) -> Document | None:
    """The case that a document holds, bare or under the key `case`. None if the document is a scenario."""
    if isinstance(case := document.data.get("case"), dict):
        lines = {key[1:]: line for key, line in document.lines.items() if key[:1] == ("case",)}
        return dataclasses.replace(document, data=case, lines=lines)
    return None if {"model", "cluster", "training"} & document.data.keys() else document


def read_case_document(path: Path) -> Document | None:
    """The case in a YAML or JSON file. None if the file is a scenario."""
    return case_in(_read_json(path) or read_document(path))
