"""A distributed LLM training benchmark. `docs/python.md` lists the public names."""

__version__ = "0.1.0"
