"""The kind `kafka`: a Kafka topic."""
