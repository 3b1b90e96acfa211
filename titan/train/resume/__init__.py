"""Resuming a run, loading initial weights, and saving checkpoints."""
