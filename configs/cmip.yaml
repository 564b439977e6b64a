# CMIP5, CMIP6 or CORDEX: one model, experiment and table, with one variable a file.
#   vstore build CMIP6/.../r1i1p1f1/day/ run.icechunk --config configs/cmip.yaml
# Each variable keeps its own height (tas 2 m, uas 10 m) as an attribute.

include: ["**/*.nc"]

# Fixed fields are often on another grid; take this line out to have them in the store. If the tree
# holds several versions of a variable, exclude all but one: they would repeat each other's steps.
exclude: ["**/*_fx_*", "**/*_Ofx_*"]

# Several members become a dimension. CMIP5 calls the attribute "realization".
# stack: [variant_label]

# Some models repeat a step where two files meet. Look at the report, then let the later file win:
# on_overlap: last
