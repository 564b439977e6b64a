"""Summaries of a store's fields: computing them, storing them, and asking for them."""
