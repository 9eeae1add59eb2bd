"""The main job, as a user runs it: prepare text, train, stop, resume, export, and load the export in Transformers."""

import sysconfig
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from .context import Context, Result, Status, Stop, metrics, require, summary_row

CONFIG = Path(__file__).with_name("main_job.yaml")
LEAST_FALL = 1.0  # of the loss, from about log(257) = 5.5; the frequencies of the bytes alone are worth 2
# In bf16 the two libraries round at different places. The run's second half moves the loss by far more than this.
LOSS_TOLERANCE = {"fp32": 5e-6, "bf16": 2**-8}


def train_and_export(context: Context, *overrides: str) -> None:
    from ithaca.engine.config.load import load_config

    corpus, run_dir = context.scratch / "corpus", context.scratch / "main-job"
    text = Path(sysconfig.get_path("stdlib"), "[a-z]*.py")
    prepared = context.ithaca("prepare", text, "--tokenizer", "bytes", "--output", corpus, "--workers", 2)
    context.note(f"Prepared {prepared.partition(f'{corpus}: ')[2].partition(';')[0]} of Python's standard library.")

    steps = load_config(CONFIG, overrides).train.steps
    command = "train", CONFIG, *overrides, f"data.train={corpus}", f"run.dir={run_dir}", *context.placement(2)
    context.ithaca(*command, f"run.stop_at_step={steps // 2}")
    kernels, rows = summary_row(context.ithaca(*command), "kernels"), metrics(run_dir)
    dtype, first, last = kernels.partition(",")[0], rows[0]["loss"], rows[-1].get("valid_loss")
    require(kernels.startswith("bf16, compiled") or not context.on_gpu, f"This is not the tuned path: {kernels}.")
    require([row["step"] for row in rows] == list(range(1, steps + 1)), f"The metrics lack some of {steps} steps.")
    require(rows[steps // 2].get("restart"), f"The second run did not resume after step {steps // 2}.")
    require(not any(row.get("skipped") for row in rows), "A step was skipped, for a loss or norm that is not finite.")
    require(last is not None and last < first - LEAST_FALL, f"The loss went from {first} only to {last}.")
    context.note(
        f"Trained {steps} steps at sp2 ({kernels}), with a resume after step {steps // 2}. "
        f"The loss fell from {first:.3f} to {last:.3f} on held-out text.",
        first_loss=first,
        valid_loss=last,
        dtype=dtype,
    )
    context.ithaca("export", run_dir, context.scratch / "export")
    context.note("Exported.")


def loss_in_transformers(context: Context) -> None:
    """Transformers scores the run's validation samples in fp32 on the CPU, each document by itself."""
    if not find_spec("transformers"):
        raise Stop(Status.SKIPPED, "Transformers is not installed: `pip install transformers`.")
    job = Result.read(context.scratch, "main-job")
    if job.status != Status.PASSED:
        raise Stop(Status.NOT_RUN, "It needs the export of main-job, which did not pass or was not selected.")
    import torch
    import transformers

    from ithaca.engine.config.load import load_config
    from ithaca.engine.data import open_validation
    from ithaca.engine.evaluation.loss import Selection

    config = load_config(context.scratch / "main-job/config.yaml")
    samples, losses = Selection(open_validation(config), config.eval.samples or "all"), []
    model = transformers.AutoModelForCausalLM.from_pretrained(context.scratch / "export", dtype=torch.float32)
    for sample in map(samples.__getitem__, range(len(samples))):
        end = len(sample.tokens) if sample.learned is None else int(sample.learned.sum())  # padding follows
        for start, stop in pairwise([0, *(start for start in sample.document_starts if start < end), end]):
            if len(tokens := torch.from_numpy(sample.tokens[start:stop])) > 1:
                with torch.no_grad():
                    logits = model(tokens[None, :-1]).logits[0].double()
                losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none"))
    ours, theirs = job.figures["valid_loss"], torch.cat(losses).mean().item()
    difference, tolerance = abs(ours - theirs), LOSS_TOLERANCE[job.figures["dtype"]]
    text = (
        f"Transformers gives {theirs:.6f} for the run's {ours:.6f}: {difference:.1e} apart, of {tolerance:.1e} allowed."
    )
    context.note(text, transformers_loss=theirs, difference=difference)
    require(difference <= tolerance, "The export is not the model that was trained.")
