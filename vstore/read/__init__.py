"""From steps and a region to an array, also for zarr and xarray. Knows nothing of training."""
