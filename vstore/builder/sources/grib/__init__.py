"""GRIB 1 and 2: from messages to variables, with one field a chunk."""
