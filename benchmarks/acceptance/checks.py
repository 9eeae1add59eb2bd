"""The checks, most valuable first. Their seconds are for a limit of ten minutes, and are estimates with a margin."""

from .runner import Check

AXES = "dp", "tp", "sp", "ring", "pp", "replicas", "ep"
# The first checks all start at once with cold caches, and each compiles on one core.
COLD_S = 220

CHECKS = [
    Check("kernels", f"{__package__}.correctness:kernels", allowance_s=COLD_S, ranks=1),
    *(Check(f"verify-{axis}", f"{__package__}.correctness:verify", (axis,), COLD_S, ranks=2) for axis in AXES),
    Check("resume", f"{__package__}.correctness:resume", allowance_s=COLD_S, ranks=2),
    Check("ithaca-8k", f"{__package__}.speed:ithaca", ("8k",), allowance_s=130, reserved_s=70),
    Check("ithaca-128k", f"{__package__}.speed:ithaca", ("128k",), allowance_s=150, reserved_s=70),
    Check("transformers-8k", f"{__package__}.speed:transformers", ("8k",), allowance_s=130),
    Check("transformers-128k", f"{__package__}.speed:transformers", ("128k",), allowance_s=150),
    Check("hardware", f"{__package__}.speed:hardware", allowance_s=100, reserved_s=30),
    Check("main-job", f"{__package__}.main_job:train_and_export", allowance_s=200, reserved_s=90),
    Check("export-loss", f"{__package__}.main_job:loss_in_transformers", allowance_s=60, reserved_s=20),
]
