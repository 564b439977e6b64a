"""`vstore export`: Kerchunk references, and real copies as Zarr 3 or Zarr 2."""
