"""Epochs in batches: the Loader, its threads, and the state from which it resumes."""
