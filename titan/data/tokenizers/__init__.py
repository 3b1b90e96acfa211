"""Tokenizers: finding, reading, counting and exporting them."""
