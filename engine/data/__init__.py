"""Turns files into samples. It has the readers, the order, blends and the position that a checkpoint stores."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
