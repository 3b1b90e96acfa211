"""Where a launch starts from, and what it saves."""
