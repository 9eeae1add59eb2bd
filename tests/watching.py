"""Looks at the operators that torch runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements, self.operators = 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.operators.append(operator.overloadpacket.__name__)
        self.elements = max(self.elements, 0, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)))
        return result
