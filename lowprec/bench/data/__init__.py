"""Streams of labelled events, from files or from a generator. Nothing here needs torch."""

from lowprec.bench.data.events import DataError, Events
from lowprec.bench.data.reading import read
from lowprec.bench.data.synthetic import synthetic

__all__ = ["DataError", "Events", "read", "synthetic"]
