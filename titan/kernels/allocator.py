"""Chooses the tensor allocator: on CPU the heap of `heap.cpp` or the system's malloc, on a GPU PyTorch's caching
allocator.
"""

import ctypes
import logging
import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from titan import torch_private
from titan.runtime.build_cache import build_once, cache_folder, fingerprint_of
from titan.spec.errors import InputError, TitanError

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("heap.cpp")
_GROWING_SEGMENTS = "expandable_segments:True"
_FAST_BINS, _TRIM_THRESHOLD, _MAP_THRESHOLD = 1, -1, -3  # mallopt's parameters
_heap: ctypes.CDLL | None = None


def use_cuda_allocator() -> str:
    """Returns the allocator's settings: the user's, or else expandable segments, which fragment less.

    Call it before the first tensor is on the GPU. Symmetric memory is not affected: it gets its memory from the driver.
    """
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):  # PyTorch's order
        if variable in os.environ:
            return os.environ[variable]
    # PyTorch reads the variables only once, and any query about the GPU may already have made it do so.
    torch_private.set_allocator_settings(_GROWING_SEGMENTS)
    return _GROWING_SEGMENTS


def use_allocator(asked: str) -> str:
    """Applies `job.cpu_allocator` to the tensors that this process creates from now on, and returns its choice."""
    global _heap
    _keep_freed_pages()
    if asked != "system" and _heap is None:
        try:
            _heap = ctypes.CDLL(str(_built_library()))
        except (TitanError, OSError) as error:
            problem = f"the tensor heap is not available: {error}"
            if asked == "heap":
                raise InputError(f'{problem}; or set job.cpu_allocator="system"') from None
            log.warning(f'{problem}. Using job.cpu_allocator="system", which takes more memory')
    if _heap is None:
        return "system"
    _heap.enable_heap(asked != "system")
    return "system" if asked == "system" else "heap"


def release_memory() -> None:
    """Call this after a run. It switches back to the system's allocator, and returns freed memory to the system."""
    if _heap is not None:
        _heap.enable_heap(False)
        _heap.trim_heap()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 64 * 2**20)  # where glibc's own adaptation ends
        ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()


def _built_library() -> Path:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        raise TitanError(f"{' or '.join(names)} was not found; install one (Debian: apt-get install g++) or set CXX")
    home = Path(torch.__file__).parent
    command = [compiler, "-O2", "-std=c++20", "-shared", "-fPIC", "-pthread", f"-I{home}/include", str(_SOURCE)]
    command += [f"-L{home}/lib", "-lc10"]

    def build(into: Path) -> None:
        done = subprocess.run([*command, "-o", into / "heap.so"], capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
            raise TitanError(f"{compiler} could not build it ({cause}); name a C++20 compiler in CXX")

    # The nodes of a cluster may share a cache, and differ in their processor or their C library.
    key = fingerprint_of(_SOURCE.read_text(), command, torch.__version__, platform.machine(), platform.libc_ver())
    return build_once(cache_folder() / "heap" / key, build) / "heap.so"


def _keep_freed_pages() -> None:
    """Stops glibc from handing freed blocks back to the kernel, only to fault their pages in again the next step.

    Those above 32 MiB, the highest threshold that glibc takes, still go back.
    """
    if platform.libc_ver()[0] == "glibc":
        # Small freed blocks that wait in fast bins keep their large neighbours from merging.
        for parameter, value in ((_MAP_THRESHOLD, 32 * 2**20), (_TRIM_THRESHOLD, -1), (_FAST_BINS, 0)):
            ctypes.CDLL(None).mallopt(parameter, value)
