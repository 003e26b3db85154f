"""Secrets at rest, signatures, and the guard on the addresses that endpoints may use."""

from outbox.security.box import SecretBox

__all__ = ["SecretBox"]
