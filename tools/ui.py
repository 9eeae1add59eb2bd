def ui() -> None:
    """To be written."""
