"""The process that ends idle sessions and deletes expired ones."""
