"""A model of the user's own, as `docs/own-model.md` describes it."""
