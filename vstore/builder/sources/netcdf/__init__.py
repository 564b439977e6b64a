"""NetCDF3 and NetCDF4, from a view of their bytes: headers, chunk addresses and values."""
