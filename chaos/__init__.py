"""Delivers under seeded faults on real processes, then checks the result: `python -m chaos`."""
