"""From a batch of ids to vectors: checking it, giving new ids rows, and reading many tables at once."""
