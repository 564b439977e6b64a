"""From a source file to a small record, which the store keeps."""
