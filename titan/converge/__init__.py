"""`titan converge`: says whether runs of the preset `converge_small` learn as its reference runs did. No torch."""
