"""A workload tells the trainer how to build, split and initialize one kind of model. Start at `workload.py`."""
