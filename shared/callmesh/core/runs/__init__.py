"""A run's life, its key, and deadlocks between keys."""
