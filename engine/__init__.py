"""From a config to a trained model: data, the step, the loop, checkpoints and metrics."""

import lazy_loader

# The names are listed in `__init__.pyi` and imported on first use, so that checking a config needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
