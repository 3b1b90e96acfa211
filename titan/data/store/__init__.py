"""Stage 4, store: writes and opens prepared folders, the token cache and the token files of other trainers."""
