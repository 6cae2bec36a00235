"""Temporary PostgreSQL, Kafka and token issuer servers on loopback, for the demo, the tests and the benchmarks."""
