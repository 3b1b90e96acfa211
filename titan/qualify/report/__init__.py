"""Renders the records of `titan qualify` and `titan machine` as tables and plots. No torch."""
