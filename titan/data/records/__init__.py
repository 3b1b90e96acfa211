"""Stage 2, records: reads documents, conversations and rows of token ids from each file format."""
