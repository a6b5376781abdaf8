"""Using a table from several threads, processes and signal handlers."""
