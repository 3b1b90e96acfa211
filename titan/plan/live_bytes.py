"""The terms in which a module's memory is described, and the bytes of the parts that several modules have."""

from typing import NamedTuple

from titan.plan.sizes import BlockSizes, MicroBatchSizes


class LiveBytes(NamedTuple):
    """The bytes that one module holds at one point of a pass."""

    activations: float
    logits: float = 0
    gradients: float = 0  # of its weights, computed so far in this backward pass

    def plus(self, activations: float = 0, gradients: float = 0) -> "LiveBytes":
        return LiveBytes(self.activations + activations, self.logits, self.gradients + gradients)


class Footprint(NamedTuple):
    saved: LiveBytes  # from the forward pass until the backward pass
    forward: tuple[LiveBytes, ...]  # the points at which each pass may peak, in their order
    backward: tuple[LiveBytes, ...]


def norm_saved(sizes: MicroBatchSizes, compiled: bool, input_bytes: int) -> int:
    """Returns the bytes that a norm saves: its input, or in eager mode on a CPU two float32 copies of it.

    The second copy is for the weight gradient, so a frozen norm does not save it.
    """
    copies = 1 if sizes.frozen else 2
    return input_bytes if compiled or sizes.gpu else 4 * copies * input_bytes // sizes.dtype_bytes


def norm_backward(sizes: MicroBatchSizes, compiled: bool, input_bytes: int) -> int:
    """Returns the peak bytes of a norm's backward pass, including what it saved and the incoming gradient."""
    return 3 * input_bytes if compiled or sizes.gpu else 20 * input_bytes // sizes.dtype_bytes


def projection_input_saved(sizes: BlockSizes, *projections: str) -> int:
    """Returns the bytes that are saved of the input that `projections` share."""
    if not sizes.saves_input(*projections):
        return 0
    size = sizes.input_bytes(projections[0])
    if sizes.compiled and sizes.float8:  # the compiler saves it in float8
        return size // 2 if sizes.tp > 1 else size // 4
    return size
