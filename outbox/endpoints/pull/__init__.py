"""Endpoints whose consumers fetch their events. delivery/pull.py hands those out."""
