"""`titan qualify`: launches the stages on every node, and has their records judged."""
