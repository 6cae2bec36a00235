"""The schema, migrations, grants and connections."""
