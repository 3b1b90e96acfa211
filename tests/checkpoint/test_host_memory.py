import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.checkpoint.jobs import assert_identical, one_rank
from titan.checkpoint.tensors import Piece, write_pieces


class Copies(TorchDispatchMode):
    """Counts the copies that are made, and the most that are alive at once."""

    def __init__(self):
        super().__init__()
        self.made, self.most = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in (torch.ops.aten.clone, torch.ops.aten._to_copy):
            self.made.append(StorageWeakRef(result.untyped_storage()))
            self.most = max(self.most, sum(not copy.expired() for copy in self.made))
        return result


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_save_holds_one_copied_piece_at_a_time(tmp_path, dtype):
    # Like a piece on a GPU, a view has to be copied before it can be written.
    tensors = {str(number): view for number, view in enumerate(torch.randn(10, 8, 8))}
    with one_rank(), Copies() as copies:
        pieces = {name: Piece.of(tensor) for name, tensor in tensors.items()}
        write_pieces(pieces, tmp_path / "saved", torch.distributed.group.WORLD, dtype)
    assert (len(copies.made), copies.most) == (10, 1)
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    assert_identical(torch.load(tmp_path / "whole.pt"), {name: t.to(dtype=dtype) for name, t in tensors.items()})
