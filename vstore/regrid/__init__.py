"""Weights that take values from one grid to another, made from latitudes and longitudes alone."""

from vstore.regrid.regridder import Method, Regridder
from vstore.regrid.weights import Weights

__all__ = ["Method", "Regridder", "Weights"]
