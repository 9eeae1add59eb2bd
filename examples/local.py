"""`python examples/local.py RANKS SCRIPT [ARGUMENT ...]`: as torchrun on one machine, but on loopback only."""

import os
import socket
import subprocess
import sys

import torch.distributed as dist

if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
    sys.exit(__doc__)
size, listener = sys.argv[1], socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
job = {
    "OMP_NUM_THREADS": "1",
    **os.environ,
    **{"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": str(port)},
    **{"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
}
ranks = [
    subprocess.Popen([sys.executable, *sys.argv[2:]], env=job | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
    for rank in range(int(size))
]
try:
    sys.exit(any(os.wait()[1] for _ in ranks))  # at the first failure
finally:
    for process in ranks:
        process.kill()
