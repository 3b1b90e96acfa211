"""From records of conversations to packed rows of ids, labels and document numbers."""
