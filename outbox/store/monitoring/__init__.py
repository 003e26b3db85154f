"""What the outbox records about itself: heartbeats, counters, backlog and health."""
