"""Agents' jobs, their queues and their slots."""
