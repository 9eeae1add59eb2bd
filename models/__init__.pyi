from .architecture import Architecture as Architecture
from .hf_parallel.parallel import SequenceParallel as SequenceParallel
from .hf_parallel.trainer import SequenceParallelMixin as SequenceParallelMixin
from .multihead.module import UlyssesMultiheadAttention as UlyssesMultiheadAttention
from .settings import register as register
