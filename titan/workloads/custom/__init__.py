"""Adapts a user's own model to the trainer, as `docs/own-model.md` describes."""
