"""The `cluster` section of a scenario."""

from typing import Annotated

from pydantic import Field

from pangusim.spec.fields import MAX_DEVICES, Amount, Factor, Share, Size, Spec, choice
from pangusim.spec.hardware import FlowScheduler, Hardware, LoadBalancing


class Scale(Spec):
    """Factors on the hardware profile's constants, to ask what other hardware would do."""

    compute: Factor = 1.0
    """A factor on the peak FLOP/s of both the matrix and the vector units."""
    memory_capacity: Factor = 1.0
    """A factor on the size of device memory."""
    memory_bandwidth: Factor = 1.0
    """A factor on the bandwidth of device memory."""
    scale_up_bandwidth: Factor = 1.0
    """A factor on the bandwidth inside a scale-up domain, such as a node or a supernode."""
    scale_out_bandwidth: Factor = 1.0
    """A factor on the bandwidth between scale-up domains."""
    host_bandwidth: Factor = 1.0
    """A factor on the bandwidth between a device and host memory."""


_SCALED = {
    "compute": ("chip.matmul_flops", "chip.vector_flops"),
    "memory_capacity": ("chip.memory_bytes",),
    "memory_bandwidth": ("chip.memory_bandwidth",),
    "scale_up_bandwidth": ("scale_up.bandwidth",),
    "scale_out_bandwidth": ("scale_out.bandwidth",),
    "host_bandwidth": ("host.bandwidth",),
}


class Network(Spec):
    """Settings of the scale-out fabric. One that is left out keeps the hardware profile's value."""

    oversubscription: Annotated[Factor, Field(ge=1, le=1024)] | None = None
    """The bandwidth of a leaf switch's device ports over that of its uplinks."""
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)] | None = None
    """Whether each queue pair is hashed to one uplink (ecmp), or packets use all uplinks evenly (spray)."""
    leaf_devices: Size | None = None
    """The devices under one leaf switch."""
    qps: Annotated[Size, Field(le=4096)] | None = None
    """The queue pairs of each connection under ecmp."""
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)] | None = None
    """Whether a sender serves its flows in turn (round_robin), or paces them to avoid incast (rate_paced)."""


class Cluster(Spec):
    """The hardware, and how much of it the job has."""

    hardware: str = Field(examples=["ascend-910b2"])
    """The name of a shipped hardware profile, or the path of your own."""
    devices: Annotated[Size, Field(le=MAX_DEVICES)] = Field(examples=[64])
    """The number of ranks. An Atlas A3 (910C) card is two."""
    price: Amount | None = None
    """The price of one device for one hour, in any currency."""
    memory_margin: Annotated[Share, Field(le=0.9)] = 0.03
    """The share of the memory limit that a plan leaves free when it is searched. It does not change `fits`."""
    scale: Scale = Scale()
    """Factors on the profile's compute, memory and bandwidths."""
    network: Network = Network()
    """Overrides for the profile's scale-out fabric."""

    def adjust(self, profile: Hardware) -> Hardware:
        """The profile with this cluster's factors and overrides."""
        values: dict[str, object] = {
            key: profile.constant(key) * factor for name, factor in self.scale for key in _SCALED[name]
        }
        if profile.scale_up.die_bandwidth:
            values["scale_up.die_bandwidth"] = profile.scale_up.die_bandwidth * self.scale.scale_up_bandwidth
        values |= {f"scale_out.{name}": value for name, value in self.network if value is not None}
        return profile.replaced(values)
