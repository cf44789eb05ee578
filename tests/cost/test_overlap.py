"""The timeline of an overlapped forward and backward."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangusim.cost.axes import DGRAD, FWD, WGRAD
from pangusim.cost.ep_overlap import ORDERS, Node, overlapped_time_s
from pangusim.cost.ops import Segment

# Microseconds in four layers of one overlapped DeepSeek-V3 forward and backward, which span 129.0 ms:
# https://github.com/deepseek-ai/profile-data (44960242), train.json.
DEEPSEEK_US = {
    Node(DGRAD, Segment.COMBINE_OUT): (4380, 5224, 6207, 7266),
    Node(FWD, Segment.ATTENTION): (4311, 4263, 4438, 4467),
    Node(DGRAD, Segment.EXPERTS): (5693, 5408, 5407, 4716),
    Node(FWD, Segment.DISPATCH_OUT): (6059, 5706, 7077, 7919),
    Node(DGRAD, Segment.DISPATCH_OUT): (7302, 7909, 7271, 7465),
    Node(WGRAD, Segment.EXPERTS): (5325, 5050, 5249, 4627),
    Node(FWD, Segment.EXPERTS): (4250, 4384, 5175, 4606),
    Node(DGRAD, Segment.ATTENTION): (9018, 9368, 9452, 9525),
    Node(WGRAD, Segment.ATTENTION): (2375, 2382, 2392, 2405),
    Node(FWD, Segment.COMBINE_OUT): (7325, 8260, 9521, 9630),
}
IDLE = dict.fromkeys(ORDERS[0], 0.0)
durations = st.fixed_dictionaries({node: st.integers(0, 100) for node in IDLE})


def test_deepseeks_measured_nodes_give_its_measured_overlap():
    layers = [IDLE | {node: times[layer] for node, times in DEEPSEEK_US.items()} for layer in range(4)]
    assert sum(map(overlapped_time_s, layers)) / 1000 == pytest.approx(129.0, rel=0.05)


def test_every_order_runs_every_node_once():
    assert all(sorted(order) == sorted(IDLE) for order in ORDERS)


def test_the_two_phases_of_different_exchanges_run_side_by_side():
    outside, inside = Node(FWD, Segment.DISPATCH_OUT), Node(DGRAD, Segment.COMBINE_UP)
    assert overlapped_time_s(IDLE | {outside: 5, inside: 3}) == 5
    assert overlapped_time_s(IDLE | {outside: 5, Node(FWD, Segment.DISPATCH_UP): 3}) == 8


@given(durations, st.sampled_from(list(IDLE)))
def test_the_overlap_lies_between_its_busiest_stream_and_its_sum_and_is_monotone(times, slower):
    streams = {node.stream for node in times}
    busiest = max(sum(time for node, time in times.items() if node.stream == stream) for stream in streams)
    forward = sum(t for node, t in times.items() if node.work == FWD and node.segment != Segment.SHARED)
    assert max(busiest, forward) <= overlapped_time_s(times) <= sum(times.values())
    assert 0 <= overlapped_time_s(times | {slower: times[slower] + 7}) - overlapped_time_s(times) <= 7
