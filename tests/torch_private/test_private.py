"""What titan takes from the inside of PyTorch is still there, and is taken in one place."""

import ast
import inspect
import re

import pytest
import torch
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from tests.tiny import ROOT
from titan import torch_private
from titan.torch_private import patches

SOURCES = {path.relative_to(ROOT / "titan").as_posix(): path.read_text() for path in (ROOT / "titan").rglob("*.py")}
OF_PYTHON = {"_replace", "_asdict", "_make", "_fields", "_exit", "_current_frames", "_actions"}
EXPECTED = {
    "dump_nccl_trace": torch.distributed.is_nccl_available(),
    "onednn_linear": torch.backends.mkldnn.is_available(),
    "enable_symmetric_memory": torch.__version__ < "2.14",
}


@pytest.mark.parametrize("name", [name for name in torch_private.NAMES if EXPECTED.get(name, True)])
def test_a_private_name_is_still_there_and_still_used(name):
    assert getattr(torch_private, name) is not None
    assert any(re.search(rf"\b{name}\b", text) for path, text in SOURCES.items() if "torch_private" not in path)


def test_a_name_that_is_gone_is_an_error(monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "foreach_norm", "torch:_no_longer")
    with pytest.raises(ImportError, match="lacks torch:_no_longer"):
        from titan.torch_private import foreach_norm  # noqa: F401


def test_what_the_patches_replace_is_still_there():
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._higher_order_ops import wrap
    from torch._inductor import config

    assert "perform_reduce_grad(" in inspect.getsource(pipelining.schedules)
    simulated_stages_vote = torch.__version__ >= "2.13" and '!= "fake"' not in inspect.getsource(pipelining.schedules)
    assert hasattr(pipelining.PipelineStage, "_warmup_backward_result") or not simulated_stages_vote
    assert "self.pipeline_order_with_comms" in inspect.getsource(pipelining.schedules)
    assert hasattr(FSDPModule, "_get_fsdp_state") and hasattr(FSDPState, "_root_post_backward_final_callback")
    assert hasattr(DTensor, "_local_tensor") and hasattr(DTensor, "__create_chunk_list__")
    assert vars(patches.takes_a_list(lambda inputs: inputs)).items() <= vars(make_boxed_func(print)).items()
    assert getattr(config, torch_private.ASYNC_TP_OPTION) is False
    hooked = torch.ones(1, requires_grad=True)
    assert not patches.has_hooks(hooked) and hooked.register_hook(abs) and patches.has_hooks(hooked)
    assert wrap.log.name == torch_private.RECOMPUTE_LOGGER


def test_resizes_are_watched_only_within_the_block():
    seen, storage = [], torch.UntypedStorage(8)
    with patches.watching_resizes(lambda _, size: seen.append(size)):
        storage.resize_(4)
    storage.resize_(2)
    assert (seen, storage.nbytes()) == ([4], 2)


def private_names(text):
    tree = ast.parse(text)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | OF_PYTHON
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self" and node.attr not in own:
            yield from re.findall(r"^_[^_].*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"[ .](_[^_]\w*)", ast.unparse(node))


def test_no_other_file_uses_a_private_name():
    assert list(private_names("import torch._dynamo; torch.ops.aten._foo(x._local_tensor)")) != []
    found = {path: names for path, text in SOURCES.items() if (names := list(private_names(text)))}
    assert list(found) == ["torch_private/patches.py"], found
