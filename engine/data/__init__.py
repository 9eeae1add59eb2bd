"""From files to samples: the readers, the order, blends and the position that a checkpoint stores."""

from .background import prefetch
from .corpus import DocumentSpan, Sample
from .indexed import write_indexed
from .samples import Samples, open_samples

__all__ = ["DocumentSpan", "Sample", "Samples", "open_samples", "prefetch", "write_indexed"]
