"""Reads run records and judges them. Never imports torch."""
