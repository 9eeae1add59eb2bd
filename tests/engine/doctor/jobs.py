"""The facts of made-up GPU jobs."""

from dataclasses import replace

from ithaca.engine.doctor.facts import Collective, Facts, Machine, Transports, Verdict
from ithaca.engine.doctor.links import link_rounds


def healthy(nodes, gpus, name="NVIDIA H100 80GB HBM3"):
    """tp fills a node. Figures vary by 4%."""
    ranks = [list(range(node * gpus, (node + 1) * gpus)) for node in range(nodes)]
    facts = []
    for rank in range(nodes * gpus):
        noise = 1 + (rank % 3 - 1) / 50
        machine = Machine(
            node=f"n{rank // gpus}",
            versions={"torch": "2.13.0"},
            device_type="cuda",
            device_name=name,
            memory_bytes=79 * 2**30,
            host_memory_bytes=2**40,
            cores=frozenset(range(64)),
            threads=8,
        )
        rates = {"bf16 matmuls": 700, "fp32 matmuls": 50, "attention": 600, "memory": 3000, "copies to the host": 25}
        facts.append(
            Facts(
                machine=machine,
                verdicts=[Verdict("attention", "flash3", "agrees with the reference", chosen=True)],
                dtype="bf16",
                rates={name: rate * noise for name, rate in rates.items()},
                collectives=[Collective("tp", "all-gather", tuple(ranks[rank // gpus]), 350 * noise)],
                transports=Transports(frozenset(["P2P", "NET/IB/GDRDMA"][: 1 + (nodes > 1)]), False, ()),
            )
        )
    for a, b in (link for links in link_rounds(ranks) for link in links):
        facts[a].links[b] = facts[b].links[a] = 360 if a // gpus == b // gpus else 45
    return facts


def change(facts, rank, part, **values):
    facts[rank] = replace(facts[rank], **{part: replace(getattr(facts[rank], part), **values)})
