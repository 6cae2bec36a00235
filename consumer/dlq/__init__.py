"""Dead letters: their format, their states, and replaying them."""
