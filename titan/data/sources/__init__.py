"""Stage 1, sources: finds the files or the hub data set that a config names, and the split of each file."""
