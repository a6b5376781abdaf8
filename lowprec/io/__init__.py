"""Saving, loading and deltas. docs/formats.md specifies what is written."""
