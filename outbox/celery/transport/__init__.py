"""The task queue's broker, which carries only ids and may be wiped at any moment."""
