"""The process that publishes outbox rows to Kafka."""
