"""Transforms: Liquid templates that give the body which an endpoint gets."""
