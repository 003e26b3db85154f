"""Python functions as endpoints."""
