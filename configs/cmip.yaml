# CMIP5, CMIP6 or CORDEX: one model, experiment, member and table, with one variable a file.
#   vstore build CMIP6/.../r1i1p1f1/day/ run.icechunk --config configs/cmip.yaml

include: ["**/*.nc"]

# Fixed fields have no time. If the tree also holds several versions of a variable, exclude all
# but one: they would repeat each other's steps.
exclude: ["**/*_fx_*", "**/*_Ofx_*"]

# Some models repeat a step where two files meet. Look at the report, then let the later file win:
# on_overlap: last

# Variables at different heights (tas at 2 m, uas at 10 m) disagree on the coordinate "height",
# so each height needs a store of its own:
# variables: [tas, tasmax, tasmin]
