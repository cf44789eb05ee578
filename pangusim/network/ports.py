"""The fast form of the fabric model, which times an exchange from its busiest link. It works on whole arrays."""

import numpy as np
from numpy.typing import ArrayLike

from pangusim.arrays import Floats
from pangusim.network.hashing import QP_THRESHOLD_BYTES, busiest_uplink_share
from pangusim.spec.hardware import ScaleOut

PAYLOAD_BYTES = 4096
"""The payload of one packet (datasheet: the largest RoCE MTU)."""
HEADER_BYTES = 64
"""The headers of one packet (assumed: htsim's figure; RoCEv2 has 58 bytes and a 4-byte frame check)."""
RECOVERY_RTTS = 0.5
"""Round trips that a link idles for each e-fold of its overflow (fitted to htsim; see docs/fabric.md)."""


def recovery_s(overflow_s: ArrayLike, rtt_s: float) -> Floats:
    """The time that a link loses to an overflow which would take `overflow_s` to send.

    Senders cut their windows by a factor once a round trip and overshoot, so the loss is logarithmic.
    """
    return np.asarray(RECOVERY_RTTS * rtt_s * np.log1p(np.maximum(overflow_s, 0.0) / max(rtt_s, 1e-12)))


def _uplink_share(fabric: ScaleOut, sent: Floats, peers: Floats, leaf_share: Floats) -> Floats | float:
    """The busiest uplink's part of a leaf's crossing bytes, scaled to a link of one port's rate."""
    uplinks = fabric.leaf_devices / fabric.oversubscription
    if fabric.load_balancing == "spray" or uplinks <= 1:
        return 1 / uplinks
    # HCCL rounds this count down. Left fractional, a larger message is never faster than a smaller one.
    qps = np.minimum(np.maximum(sent / (peers * QP_THRESHOLD_BYTES), 1), fabric.qps)
    return busiest_uplink_share(fabric.leaf_devices * peers * leaf_share * qps, uplinks)


def port_time_s(
    fabric: ScaleOut,
    *,
    sent_bytes: ArrayLike,
    received_bytes: ArrayLike,
    peers: ArrayLike,
    leaf_share: ArrayLike,
) -> Floats:
    """The time of one exchange on the scale-out fabric, before any `efficiency`. Arguments broadcast.

    Every device sends `sent_bytes` of payload, evenly over `peers` connections. The busiest receiver
    takes `received_bytes`. The fraction `leaf_share` of all bytes and connections crosses a spine.
    """
    sent = np.asarray(sent_bytes, dtype=np.float64)
    crossing = np.asarray(leaf_share, dtype=np.float64)
    port = np.maximum(sent, received_bytes)
    leaf = ((fabric.leaf_devices - 1) * sent + port) * crossing
    busiest = np.maximum(port, leaf * _uplink_share(fabric, sent, np.maximum(peers, 1.0), crossing))

    # Senders are done after their own bytes, or the busiest port's if paced. The rest has queued.
    queued = busiest - (port if fabric.scheduler == "rate_paced" else sent)
    wire = 1 + HEADER_BYTES / PAYLOAD_BYTES
    overflow_s = (queued * wire - fabric.buffer_bytes) / fabric.bandwidth
    time_s = busiest * wire / fabric.bandwidth + recovery_s(overflow_s, 2 * fabric.latency_s)
    return np.where(port > 0, time_s + fabric.latency_s, 0.0)
