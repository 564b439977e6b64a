# ERA5 from the Climate Data Store, one file for each month or year.
#   vstore build era5/ era5.icechunk --config configs/era5.yaml
# The time is found whether it is called "time" or "valid_time".

include: ["**/*.nc"]

# Older downloads pack each file with its own scale_factor, and newer ones have a time chunk that
# does not divide the month. Segments reference both without a copy. If plain Zarr readers must
# see the variables in the root group, choose "copy" instead.
misfits: segment

# To take only some variables:
# variables: [t2m, tp]

# Invariant fields come with one step, whose date means nothing:
# static: [z, lsm]
