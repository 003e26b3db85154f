"""The broker, which carries only ids and may be wiped at any moment."""
