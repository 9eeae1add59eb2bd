"""Sets NCCL's variables. NCCL reads them when it makes its first communicator, which is at its first collective."""

import os
import pwd
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.cuda import nccl

from ...parallel_state.errors import Refusal
from ...parallel_state.torch_private import nccl_has_started
from .job import Job
from .report import say
from .status import node_name

SITE_FILE = Path("/etc/nccl.conf")
FIRST_WITH_SHARED_GPUS = (2, 30)
CTAS_ON_A_SHARED_GPU = 16  # The GPU's ranks share these, since kernels that wait for each other must fit together.


@dataclass(frozen=True)
class Setting:
    """If no config key needs the variable, its value is a default, and the user's own value wins."""

    name: str
    value: str
    needed_by: str = ""


def configure_nccl(job: Job, *, deterministic: bool, share_gpus: bool) -> None:
    """All ranks call it together, before their first collective on a GPU. A second call changes nothing."""
    if job.device.type != "cuda" or job.world_size == 1 or "cuda:nccl" not in dist.get_backend_config():
        return
    given = given_variables(os.environ)
    # Kernels of different communicators can deadlock unless they start in the order of their launches.
    settings = [Setting("NCCL_LAUNCH_ORDER_IMPLICIT", "1")]
    if deterministic:  # Ring is the one algorithm that every collective has.
        settings.append(Setting("NCCL_ALGO", "Ring", "train.deterministic=true"))
    if (sharers := ranks_per_gpu(job, share_gpus)) > 1:
        one_node = len(set(job.from_all(node_name()))) == 1
        settings += _for_shared_gpus(sharers, job.rank, one_node, given)
    missing = _missing(settings, given)
    if missing and nccl_has_started(job.device):
        _report_too_late(missing, job.rank)
    else:
        os.environ.update({setting.name: setting.value for setting in missing})


def ranks_per_gpu(job: Job, share_gpus: bool) -> int:
    """Returns the most ranks that any one GPU of the job has. All ranks call it together."""
    if not share_gpus or job.device.type != "cuda":
        return 1
    # An index would not do: Slurm may show each task its own GPU as number 0.
    gpus = job.from_all(str(torch.cuda.get_device_properties(job.device).uuid))
    return max(map(gpus.count, set(gpus)))


def given_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns what NCCL would see: the environment overrides the user's nccl.conf, which overrides the site's."""
    files = [SITE_FILE]
    with suppress(KeyError):  # A container may have no entry for this user.
        files.append(Path(env.get("NCCL_CONF_FILE") or Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")))
    found: dict[str, str] = {}
    for file in files:
        with suppress(OSError):
            pairs = (line.partition("=") for line in reversed(file.read_text(errors="replace").splitlines()))
            found |= {name: value for name, _, value in pairs}
    return {name: value for name, value in (found | dict(env)).items() if name.startswith("NCCL_") and value}


def _for_shared_gpus(sharers: int, rank: int, one_node: bool, given: Mapping[str, str]) -> list[Setting]:
    key = "run.share_gpus=true"
    settings = [
        Setting("NCCL_MAX_CTAS", str(max(1, CTAS_ON_A_SHARED_GPU // sharers))),
        Setting("NCCL_NET_GDR_LEVEL", "LOC"),
        # NCCL's default, 2, lets it do without NVLink SHARP, which cannot serve two ranks of one GPU.
        Setting("NCCL_NVLS_ENABLE", "0", key if given.get("NCCL_NVLS_ENABLE") == "1" else ""),
    ]
    if tuple(nccl.version()[:2]) >= FIRST_WITH_SHARED_GPUS and given.get("NCCL_MULTI_RANK_GPU_ENABLE") != "0":
        return [*settings, Setting("NCCL_MULTI_RANK_GPU_ENABLE", "1", key)]
    # NCCL looks for a GPU's second rank only on the same host, so each rank poses as a host of its own.
    settings += [Setting("NCCL_HOSTID", f"{node_name()}-rank-{rank}", key), Setting("NCCL_MNNVL_ENABLE", "0")]
    if one_node:
        settings += [Setting("NCCL_NET", "Socket"), Setting("NCCL_SOCKET_IFNAME", "lo")]
    return settings


def _missing(settings: list[Setting], given: Mapping[str, str]) -> list[Setting]:
    """Returns the settings that the user has not made. A value that contradicts a needed one is refused."""
    for setting in settings:
        value = given.get(setting.name, setting.value)
        if setting.needed_by and value.lower() != setting.value.lower():
            raise Refusal(
                f"{setting.needed_by} needs {setting.name}={setting.value}, but the environment or an nccl.conf has "
                f"{setting.name}={value}. Remove that, or turn the key off."
            )
    return [setting for setting in settings if setting.name not in given]


def _report_too_late(missing: list[Setting], rank: int) -> None:
    """Only a program that makes its own process group can have used NCCL before it calls Ithaca."""
    keys = " and ".join(dict.fromkeys(setting.needed_by for setting in missing if setting.needed_by))
    text = (
        f"NCCL has started without {' '.join(f'{setting.name}={setting.value}' for setting in missing)}. "
        "Export that before the program starts, or use no collective and no device_id before calling Ithaca."
    )
    if keys:
        raise Refusal(f"{keys} comes too late: {text}")
    if rank == 0:
        say(f"warning: {text}")
