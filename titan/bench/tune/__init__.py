"""`titan tune`: measures candidate layouts of a job, and writes the fastest as a job file."""
