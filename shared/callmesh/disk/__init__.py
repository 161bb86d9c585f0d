"""A worker's local store. It is a cache of Kafka, and may be lost at any time."""
