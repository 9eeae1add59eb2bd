def evaluate() -> None:
    """To be written."""
