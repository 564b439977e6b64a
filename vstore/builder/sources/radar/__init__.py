"""Radar composites: one VirtualiZarr parser a format, and what the three share."""
