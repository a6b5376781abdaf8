"""A table's gradient, kept as rows, and what keeps it with the ids that earned it."""
