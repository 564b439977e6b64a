# RADKLIM YW: rainfall every 5 minutes, one file a day, as YYYY/MM/YW_2017.002_YYYYMMDD.nc.
#   vstore build radklim/ radklim-yw.icechunk --config configs/radklim-yw.yaml
# DWD's yearly archives need only gunzip. Take 2021 from the "supplement" archive.

# Only this product, should RW lie beside it.
include: ["**/YW_*.nc"]

# Superseded files, which repeat the steps of the corrected ones.
exclude: ["**/*_old/**"]

# The rain; its coordinates and crs come along.
variables: [RR]
