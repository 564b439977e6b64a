"""Streams, and what turns them into samples: which frames, which cells, and which values."""
