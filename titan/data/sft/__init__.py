"""Supervised fine-tuning (SFT): renders conversations with a chat template, and computes their loss masks."""
