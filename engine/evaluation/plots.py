"""Plots the results of `ithaca eval`. This is the only file that needs matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot_loss(results: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, source in results["sources"].items():
        rows = source["by_position"]
        middles = [(row["first"] * row["last"]) ** 0.5 for row in rows]
        label = f" {_literal(name)}"  # Without the space, a label that starts with an underscore would be hidden.
        axes.plot(middles, [row["loss"] for row in rows], marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="tokens of the document before the target", ylabel="loss")
    axes.set_title(f"Loss by position\n{_literal(title)}", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=150)


def plot_passkey(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    lengths, depths = (sorted({row[key] for row in rows}) for key in ("length", "depth"))
    accuracy = np.reshape([row["accuracy"] for row in rows], (len(lengths), len(depths))).T
    figure = Figure(figsize=(max(7, 0.7 * len(lengths)), max(4.5, 0.25 * len(depths))), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(accuracy, vmin=0, vmax=1, aspect="auto"), label="keys retrieved")
    for (y, x), share in np.ndenumerate(accuracy):
        axes.text(x, y, f"{share:.0%}", ha="center", va="center", color="black" if share > 0.5 else "white")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
    axes.set(xlabel="tokens in the prompt", ylabel="depth of the key (0 is the start)")
    axes.set_title(f"Passkey retrieval\n{_literal(title)}", fontsize=10)
    figure.savefig(path, dpi=150)


def _literal(text: str) -> str:
    """Between dollar signs, matplotlib would read a path as a formula. A long one keeps its end."""
    return (text if len(text) <= 80 else f"...{text[-77:]}").replace("$", r"\$")
