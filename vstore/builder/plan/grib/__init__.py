"""Which GRIB fields are one variable, decided over the whole archive.

`census` sums the records up, `identities` decides from that summary alone, and `records` applies
the decisions to one file at a time.
"""
