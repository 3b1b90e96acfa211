"""`titan tune`: measures candidate layouts of a job, and writes the fastest one as a job file.

`run.py` leads through the other modules: `candidates.py` chooses the settings to try, `trials.py` measures one of
them, `selection.py` picks the winner, and `job_file.py` and `report.py` write the result.
"""
