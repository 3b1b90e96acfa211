"""Turns measurements into checks that pass, fail or stay undecided. No torch."""
