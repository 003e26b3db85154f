"""Jobs that do nothing, on the outbox and on other queues."""
