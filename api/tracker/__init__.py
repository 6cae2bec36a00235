"""The public tracker, which browsers call to start sessions and views."""
