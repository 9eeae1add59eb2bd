def doctor() -> None:
    """To be written."""
