"""From arrays to what a training job takes: windows, samples, epochs and batches."""
