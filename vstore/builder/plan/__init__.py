"""From records to the arrays of the store, or to problems. No I/O."""
