"""Frozen models: tables made of plain torch ops, which every exporter can capture."""
