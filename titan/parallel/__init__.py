"""FSDP, tensor, context, expert and pipeline parallelism, activation checkpointing, float8 and torch.compile.

It imports no model. Start at `apply.py`.
"""
