"""Shared code without domain knowledge: settings, telemetry, Kafka clients and the life cycle of a process."""
