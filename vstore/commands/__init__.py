"""One module a command, with its report."""
