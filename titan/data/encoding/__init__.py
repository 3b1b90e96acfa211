"""Stage 3, encoding: turns records into token ids and loss masks, on all cores."""
