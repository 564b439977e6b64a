"""The nodes that a stream is built from. Each does one operation on a batch of items."""
