"""Judges a cluster: rates against peers, a baseline and marks, and the health of its cards."""
