"""Frozen models: tables made of plain torch ops, which every exporter can capture."""

from lowprec.serving.freezing import freeze

__all__ = ["freeze"]
