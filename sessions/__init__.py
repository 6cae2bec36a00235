"""The domain: sessions, the linking rule, its events and the statements that store them."""
