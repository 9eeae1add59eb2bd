"""Kernels for the gated delta rule behind one interface, and the choice among them."""

from .chunked import Chunked as Chunked
from .interface import DeltaInputs as DeltaInputs
from .interface import DeltaKernel as DeltaKernel
