"""The layer that runs tables: who owns their rows, how many are read at once, and their gradients."""
