"""The `user-activity` command and the local servers for development."""
