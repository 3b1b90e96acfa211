"""Measures a training run: throughput, MFU, memory, goodput, stragglers and profiles, and logs the results."""
