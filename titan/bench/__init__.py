"""Launches child jobs: sweeps, interleaved comparisons and bisections. It never imports torch."""
