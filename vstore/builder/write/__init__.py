"""From a plan to a commit."""
