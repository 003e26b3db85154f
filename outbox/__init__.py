"""A transactional outbox for MongoDB."""
