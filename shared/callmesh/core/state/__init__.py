"""Rows, timers, effects and the directory: what every other part of the core stands on."""
