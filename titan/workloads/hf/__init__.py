"""Imports and exports Hugging Face models."""
