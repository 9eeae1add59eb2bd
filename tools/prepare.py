def prepare() -> None:
    """To be written."""
