# RADKLIM RW: hourly rainfall, one file a month, as YYYY/RW_2017.002_YYYYMM.nc.
#   vstore build radklim/ radklim-rw.icechunk --config configs/radklim-rw.yaml
# DWD's yearly archives need only gunzip. Take 2021 from the "supplement" archive.

# Only this product, should YW lie beside it.
include: ["**/RW_*.nc"]

# Superseded files, which repeat the steps of the corrected ones.
exclude: ["**/*_old/**"]

# The rain; its coordinates and crs come along.
variables: [RR]
