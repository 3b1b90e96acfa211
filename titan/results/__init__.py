"""Reads run records and judges them. Never imports torch.

`read.py` loads records, `migration.py` brings them up to date, and `groups.py` finds the repeats among them. From
there, `compare.py` judges two sets of runs, `history.py` a series over time, and `ranking.py` the cases of a sweep.
"""
