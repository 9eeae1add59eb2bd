"""What the fork server loads once, so that no rank has to."""

import gc

import hypothesis  # noqa: F401
import numpy.ma  # noqa: F401
import pytest  # noqa: F401
import torch._inductor.codegen.cpp
import torch._inductor.compile_fx
import torch.distributed.checkpoint
import torch.distributed.pipelining
import torch.utils.serialization

import ithaca.engine.training.loop  # noqa: F401
import tests.oracle
from ithaca.models.architecture import FAMILIES

for family in FAMILIES.all():  # A config's classes are made at its first use, which is a fifth of a short rank's time.
    tests.oracle.make_config(
        model={"model_type": family, "num_key_value_heads": None, "head_dim": None, "hidden_size": 64}
    )
torch._inductor.codecache.torch_key()  # it hashes all of torch's source
gc.freeze()  # a collection in a rank would copy every page
