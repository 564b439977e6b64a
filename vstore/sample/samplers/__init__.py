"""Samplers choose the anchor, the crop and the members of each index. They read no samples."""
