"""The internal link endpoint, which the favorites service calls."""
