"""Sets of samples: streams that are joined at anchors, and concatenations of those."""
