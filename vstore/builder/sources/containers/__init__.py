"""Files that hold other files: plain tars, and compressed files of one field."""
