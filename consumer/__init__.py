"""The process that reads sign-ins from Kafka and applies them in PostgreSQL transactions."""
