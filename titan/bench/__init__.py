"""Runs things: sweeps, comparisons in turns, bisections. Never imports torch."""
