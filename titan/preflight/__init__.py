"""The checks that refuse a job before any rank starts.

`job.py` runs them in order, and `config.py` runs those of `titan config`.
"""
