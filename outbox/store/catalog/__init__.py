"""What operators configure: endpoints, exchanges, bindings and tokens."""
