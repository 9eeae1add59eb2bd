"""Why an optional GPU library cannot serve here. Each answer is a clause about "it", or None if nothing is amiss."""

from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec

import torch

from ...parallel_state.errors import Refusal
from ...parallel_state.torch_private import parameters_of

INSTALL_APEX = "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex"


def capability(device: torch.device) -> tuple[int, int]:
    """Returns (9, 0) on an H100, and (0, 0) where there is no GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.cuda.is_available() else (0, 0)


def cudnn_version() -> int:
    """Returns 0 if torch finds none that it can use."""
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # A cluster's LD_LIBRARY_PATH often leads to another cuDNN than torch was built for.
        return 0


def gpu_problem(device: torch.device, least: tuple[int, int] = (1, 0)) -> str | None:
    found = capability(device)
    if found == (0, 0):
        return "it needs a GPU"
    if found < least:
        return "it needs a GPU of compute capability {}.{} or more, and this one has {}.{}".format(*least, *found)
    return None


def import_problem(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return "it is not installed"
        return f"importing {module} raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
    return None


def interface_problem(module: str, functions: Iterable[str], keywords: Iterable[str] = ()) -> str | None:
    """These libraries show the log-sum-exp only in private functions, which change between releases."""
    if problem := import_problem(module):
        return problem
    for name in functions:
        function = getattr(import_module(module), name, None)
        if function is None:
            return f"the installed version has no {module}.{name}"
        if unknown := [keyword for keyword in keywords if keyword not in parameters_of(function)]:
            return f"the installed version's {module}.{name} does not take {', '.join(unknown)}"
    return None


def apex_problem() -> str | None:
    spec = find_spec("apex")
    if spec is None:
        return "it is not installed"
    # Its neighbours on disk tell the two apart, since PyPI's does not even import on a current Python.
    if not PathFinder.find_spec("multi_tensor_apply", list(spec.submodule_search_locations or [])):
        return "the installed `apex` is PyPI's unrelated web package, which `pip uninstall apex` removes"
    if problem := import_problem("apex.multi_tensor_apply"):
        return problem
    loaded = import_module("apex.multi_tensor_apply").multi_tensor_applier.available
    return None if loaded else "it was built without its CUDA extensions, or for another torch"


def refusal(key: str, asked: str, problems: Iterable[str | None], install: str | None, otherwise: str) -> Refusal:
    ways = f"It installs with `{install}`. Or set" if install else "Set"
    reasons = "; ".join(filter(None, problems))
    return Refusal(f"kernels.{key}={asked} cannot run here: {reasons}. {ways} kernels.{key}={otherwise}.")
