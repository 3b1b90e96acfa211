"""Checks of a job: its layout against one process, and its memory on fake tensors."""
