"""From the values of samples back to places and times: datasets, files and pictures."""
