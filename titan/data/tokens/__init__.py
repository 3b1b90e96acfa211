"""Token ids: caches, files, streams and the order of rows."""
