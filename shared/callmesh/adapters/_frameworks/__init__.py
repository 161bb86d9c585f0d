"""Runs other frameworks' agents on steps. `serving.py` is where to begin."""
