"""Splitting tables among ranks, and the lookups that travel between them."""
