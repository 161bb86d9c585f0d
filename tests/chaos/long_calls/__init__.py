"""Drills with long calls open: deploys, broker pauses, a killer, a slow link, and heavy steps."""
