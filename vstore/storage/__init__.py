"""Access to repositories and source files, from any process."""
