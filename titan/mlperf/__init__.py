"""MLPerf Training's Llama 3.1 8B task, unofficially: its log, its rules and its score. No torch.

A run's log is derived from its records. So one call writes it, and `titan mlperf` can hold it to them.
"""
