"""`vstore verify --deep`: what readers get from a store, against decoders that are not ours."""
