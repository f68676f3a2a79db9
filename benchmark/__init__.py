"""Measurements of the scripts. Each module is a command: python -m benchmark.NAME --help."""
