"""A run's saves, failures and GPU-hours, as text and as JSON."""

from typing import Any

from .booking import HOUR_S, Booking, Outcome
from .hardware import Hardware


def duration_text(seconds: float) -> str:
    units = ("days", 86400), ("h", 3600), ("min", 60)
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds / size:,.1f} {unit}"


def cost_text(days: float, gpu_hours: float) -> str:
    return f"{days:,.2f} days and {gpu_hours:,.{0 if gpu_hours >= 100 else 1}f} GPU-hours"


def booking_data(booking: Booking, hardware: Hardware) -> dict[str, Any]:
    times, best = booking.times, booking.best
    return {
        "gpu_hours": booking.gpu_hours,
        "saving": {
            "storage_gb_per_s": booking.storage_bytes_per_s / 1e9,
            "pause_s": times.pause,
            "write_s": times.write,
            "resume_s": booking.resume_s,
        },
        "failures": {
            "gpu_mtbf_hours": hardware.gpu_mtbf_hours,
            "job_mtbf_hours": times.between_failures / HOUR_S,
            "restart_s": times.restart,
        },
        "as_configured": booking.outcome(booking.configured)._asdict(),
        "at_best": booking.outcome(best)._asdict()
        | {"every_minutes": best.every_minutes, "overrides": _overrides(booking)},
    }


def saving_text(booking: Booking) -> str:
    times = booking.times
    return (
        f"a pause of {duration_text(times.pause)}; at {booking.storage_bytes_per_s / 1e9:,g} GB/s, "
        f"{duration_text(times.write)} to write{' in the background' * times.background} and "
        f"{duration_text(booking.resume_s)} to resume"
    )


def booking_rows(booking: Booking, hardware: Hardware) -> dict[str, str]:
    times, configured = booking.times, booking.outcome(booking.configured)
    saves = f"a save every {duration_text(configured.interval_s)}" if booking.configured.every else "no saves"
    best = " ".join(_overrides(booking))
    return {
        "failures": f"one every {duration_text(times.between_failures)} ({hardware.gpu_mtbf_hours:,.0f} h for a GPU), "
        f"and {duration_text(times.restart)} to restart",
        "to book": f"with {saves}, {_outcome_text(configured)}",
        "at best": f"with {best}, {_outcome_text(booking.outcome(booking.best))}" * bool(best),
    }


def _overrides(booking: Booking) -> list[str]:
    keys = zip(booking.best._fields, booking.best, booking.configured, strict=True)
    return [f"checkpoint.{key}={best:.15g}" for key, best, configured in keys if best != configured]


def _outcome_text(outcome: Outcome) -> str:
    if outcome.days is None or outcome.gpu_hours is None:
        return "the run would never end, since failures or slurm.time leave it no time to train"
    return f"{outcome.training_share:.1%} of the time is training: {cost_text(outcome.days, outcome.gpu_hours)}"


def totals_data(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds up the plans of a recipe's stages. If one would never end, neither would the recipe."""

    def total(plans: list[dict[str, Any]]) -> dict[str, float | None]:
        ends = all(each["days"] is not None for each in plans)
        return {key: sum(each[key] for each in plans) if ends else None for key in ("days", "gpu_hours")}

    return total(stages) | {key: total([each[key] for each in stages]) for key in ("as_configured", "at_best")}


def totals_text(totals: dict[str, Any]) -> str:
    configured = totals["as_configured"]
    booked = "would never end" if configured["days"] is None else f"take {cost_text(**configured)}"
    return f"{cost_text(totals['days'], totals['gpu_hours'])}. With saves and failures they {booked}"
