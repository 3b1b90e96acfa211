"""Tokenizers: finds, loads, builds and exports them. Stage 3 (`encoding`) runs them on records."""
