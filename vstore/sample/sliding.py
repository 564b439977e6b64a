from vstore.sample.schedule import Extent
from vstore.sample.windows.sliding import Windows

__all__ = ["Extent", "Windows"]
