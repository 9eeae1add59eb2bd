"""From files to samples: the readers, the order, blends and the position that a checkpoint stores."""

from .background import prefetch
from .corpus import DocumentSpan, Sample
from .samples import Samples, open_samples
from .validation import open_for_evaluation, open_validation
from .writer import write_indexed

__all__ = [
    "DocumentSpan",
    "Sample",
    "Samples",
    "open_for_evaluation",
    "open_samples",
    "open_validation",
    "prefetch",
    "write_indexed",
]
