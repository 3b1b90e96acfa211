"""Restores the process-wide settings that a run changes, for a program that calls titan and then goes on."""

import gc
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention import current_flash_attention_impl, restore_flash_attention_impl

from titan.kernels.allocator import release_memory
from titan.runtime import torchrun
from titan.runtime.cores import bind_threads
from titan.torch_private import RECOMPUTE_LOGGER, functorch_config


@contextmanager
def restoring_process_state() -> Iterator[None]:
    if torchrun.place().size > 1:  # a worker, which ends with its run
        yield
        return
    with ExitStack() as undo:
        undo.callback(release_memory)
        undo.callback(gc.collect)  # a trainer has reference cycles
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # a process group wraps it
        undo.callback(setattr, functorch_config, "activation_memory_budget", functorch_config.activation_memory_budget)
        undo.callback((log := logging.getLogger(RECOMPUTE_LOGGER)).setLevel, log.level)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(_set_determinism, _determinism())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if current_flash_attention_impl() is None:
            undo.callback(lambda: current_flash_attention_impl() and restore_flash_attention_impl())
        if hasattr(os, "sched_getaffinity"):
            undo.callback(_set_cores, os.sched_getaffinity(0))
        if not dist.is_initialized():  # a failure can leave one behind
            undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        yield


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(wanted: tuple[bool, bool]) -> None:
    if _determinism() != wanted:  # setting it loads the compiler
        torch.use_deterministic_algorithms(wanted[0], warn_only=wanted[1])


def _set_cores(cores: set[int]) -> None:
    if os.sched_getaffinity(0) != cores:
        bind_threads(cores)
