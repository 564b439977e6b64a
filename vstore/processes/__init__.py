"""Running work elsewhere: in helper processes, after forks, on threads and on Dask."""
