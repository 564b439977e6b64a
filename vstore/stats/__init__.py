"""Moments of a store's fields: computing them, and asking for them."""
