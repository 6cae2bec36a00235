"""Structured logs and distributed traces."""
