"""Saves sharded checkpoints, and resumes them on any layout. `docs/checkpoints.md` gives the format."""

import lazy_loader

# The names are listed in `__init__.pyi` and imported on first use, so that listing checkpoints needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
