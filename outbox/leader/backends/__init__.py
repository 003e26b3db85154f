"""The lease backends that ship with the library."""
