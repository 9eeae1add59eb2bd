"""Writes the tutorial's data: made-up ships' logs to pretrain on, and conversations about them to tune on.

The language is so small that a tiny model learns it in a minute. The files are the same on every machine.
"""

import json
import random
from pathlib import Path

GOODS = {
    "Ithaca": "goats",
    "Naxos": "marble",
    "Crete": "honey",
    "Rhodes": "roses",
    "Samos": "wine",
    "Corfu": "olives",
    "Delos": "silver",
    "Lemnos": "wheat",
}
WINDS = ["north", "south", "east", "west"]
EVENTS = ["A storm tore the sail.", "The sea was calm.", "We rowed all night.", "Dolphins followed the ship."]


def log(rng: random.Random) -> str:
    """Returns one voyage, which is between 2 and 64 days long."""
    days = []
    for _ in range(round(2 ** rng.uniform(1, 6))):
        island = rng.choice(list(GOODS))
        weather = f"The wind blew from the {rng.choice(WINDS)}. {rng.choice(EVENTS)}"
        days.append(f"{weather} We landed on {island} and bought {GOODS[island]}.")
    return "\n".join(days)


def conversation(question: str, island: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": question.format(island)},
        {"role": "assistant", "content": f"They sell {GOODS[island]}."},
    ]


def write(name: str, records: list[dict]) -> None:
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{name}: {len(records):,} records")


if __name__ == "__main__":
    rng = random.Random(0)
    write("logs.jsonl", [{"text": log(rng)} for _ in range(2000)])
    questions = ["What can I buy on {}?", "What do they sell on {}?", "What is sold on {}?"]
    write("chats.jsonl", [{"messages": conversation(question, island)} for question in questions for island in GOODS])
