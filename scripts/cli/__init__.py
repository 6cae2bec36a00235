"""The `user-activity` command. Each module defines one command, and is imported only when that command is needed."""
