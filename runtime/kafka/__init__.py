"""Settings, clients and patches for kafka-python."""
