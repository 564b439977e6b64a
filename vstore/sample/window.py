from vstore.sample.windows.window import Window

__all__ = ["Window"]
