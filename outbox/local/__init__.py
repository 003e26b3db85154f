"""Runs the stack as local processes, for `outbox dev`, `outbox demo` and the tests."""
