"""From a file to its variables, values and chunk addresses; one module a format."""
