"""The checks that time nothing, and so run side by side. They use the main job's model, to share its compiled code."""

import shutil
from pathlib import Path

from .context import Context, metrics, require, summary_row
from .main_job import CONFIG

SAVED_STEP, LAST_STEP = 3, 6


def kernels(context: Context) -> None:
    """The self-test of every kernel that is installed, as `ithaca doctor` runs them, but without its timing."""
    import torch

    from ithaca.engine.config.load import load_config
    from ithaca.engine.doctor.kernels import judge_kernels
    from ithaca.models.attention.kernels import Needs

    config = load_config(CONFIG)
    device, dtype = (
        (torch.device("cuda", 0), torch.bfloat16) if context.on_gpu else (torch.device("cpu"), torch.float32)
    )
    verdicts = judge_kernels(config.kernels, Needs(device, dtype, config.model.head_size, windowed=True))
    for each in verdicts:
        print(f"kernels.{each.key}={each.name}: {each.text}")
    sound = [each for each in verdicts if not each.wrong and not each.text.startswith("cannot run")]
    names = ", ".join(f"{each.key}={each.name}" + " (a run's choice)" * each.chosen for each in sound)
    texts = {f"{each.key}={each.name}": each.text for each in verdicts}
    context.note(f"These agree with the reference: {names or 'none'}.", verdicts=texts)
    wrong = [f"{each.key}={each.name}: {each.text}" for each in verdicts if each.wrong]
    require(not wrong, " ".join(wrong))


def verify(context: Context, axis: str) -> None:
    overrides = [f"parallel.{each}={2 if each == axis else 1}" for each in ("tp", "sp", "ring", "pp", "replicas", "ep")]
    if axis == "dp":  # Weights are then gathered for each micro-batch, beside the streams that offload
        overrides += ["memory.mode=smallest"]
    if axis == "ep":  # One layer keeps its activations, and one is recomputed.
        overrides += ["model.model_type=mixtral", "memory.recompute_layers=1"]
    if axis == "ring":  # cuDNN takes a block of the ring only if it has this many heads and tokens
        overrides += ["model.num_attention_heads=64", "model.num_key_value_heads=32", "data.document_mask=false"]
        overrides += [f"data.seq_len={8192 if context.on_gpu else 512}"]
    # The bound on a bf16 loss narrows with the tokens, but the rounding of 257 embeddings does not average out.
    overrides += [f"train.global_batch={1 if axis == 'ring' else 4}"]
    output = context.ithaca("verify", CONFIG, *overrides, *context.placement(2))
    comparison = [line for line in output.splitlines() if "against one rank in fp32" in line]
    require(comparison and "OK: the loss" in output, "`ithaca verify` ended without its verdict.")
    context.note(f"{comparison[0]}.", kernels=summary_row(output, "kernels"))


def resume(context: Context) -> None:
    """A copy of a finished run goes back to its first checkpoint, and must then end as the run did."""
    unbroken, resumed = context.scratch / "unbroken", context.scratch / "resumed"
    settings = [f"train.steps={LAST_STEP}", f"checkpoint.every={SAVED_STEP}", "train.deterministic=true"]
    settings += ["eval.every=0", *context.placement(2)]
    context.ithaca("train", CONFIG, f"run.dir={unbroken}", *settings)
    shutil.copytree(unbroken, resumed)
    context.ithaca("train", CONFIG, f"run.dir={resumed}", f"checkpoint.rollback_to=step-{SAVED_STEP:06}", *settings)
    compare_runs(context, unbroken, resumed)


def compare_runs(context: Context, unbroken: Path, resumed: Path) -> None:
    restarts = [row["step"] for row in metrics(resumed) if row.get("restart")]
    require(restarts == [SAVED_STEP + 1], f"The copy restarted at steps {restarts}, not at {SAVED_STEP + 1}.")
    expected, found = ([(row["loss"], row["grad_norm"]) for row in metrics(run)] for run in (unbroken, resumed))
    require(found == expected, f"Losses and gradient norms differ: {expected[SAVED_STEP:]}, then {found[SAVED_STEP:]}.")
    before, after = _stored_bits(unbroken), _stored_bits(resumed)
    differing = [name for name in before | after if before.get(name) != after.get(name)]
    require(not differing, f"{len(differing)} tensors differ after step {LAST_STEP}, such as {differing[:3]}.")
    steps = f"Steps {SAVED_STEP + 1} to {LAST_STEP}"
    context.note(f"{steps} repeat to the bit: losses, gradient norms and all {len(before)} saved tensors.")


def _stored_bits(run_dir: Path) -> dict[str, bytes]:
    import torch

    from ithaca.engine.checkpoint import open_checkpoint
    from ithaca.parallel_state.pieces import Piece

    checkpoint = open_checkpoint(run_dir)
    require(checkpoint.step == LAST_STEP, f"The last checkpoint of {run_dir.name} is of step {checkpoint.step}.")
    tensors = {name: torch.empty(shape) for name, shape in checkpoint.shapes.items()}
    checkpoint.load({name: Piece.whole(tensor) for name, tensor in tensors.items()})
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
