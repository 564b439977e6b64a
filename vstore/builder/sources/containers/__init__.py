"""Files that hold other files: tars, zips and compressed files."""
