"""Benchmarks of user-activity and its peers on the same PostgreSQL and Kafka. Every run verifies its own output."""
