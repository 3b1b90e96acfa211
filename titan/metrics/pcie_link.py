"""The bandwidth of PCIe links, which limit the copies between host and GPU."""

from collections.abc import Iterable
from typing import NamedTuple

# Gigatransfers a second on one lane, by generation.
TRANSFER_RATES = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}


class PcieLink(NamedTuple):
    generation: int
    width: int

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.width}"

    @property
    def bytes_per_s(self) -> float:
        """The bandwidth in one direction, after line encoding and before packet headers."""
        payload = 8 / 10 if self.generation <= 2 else 128 / 130
        return TRANSFER_RATES[self.generation] * 1e9 * payload * self.width / 8


def slowest_link(path: Iterable[PcieLink], measured_bytes_per_s: float) -> PcieLink | None:
    """Returns the bottleneck of a path. A link slower than a measured copy over it is a hypervisor's fake, and is
    ignored.
    """
    real = [link for link in path if link.bytes_per_s >= measured_bytes_per_s]
    return min(real, key=lambda link: link.bytes_per_s, default=None)
