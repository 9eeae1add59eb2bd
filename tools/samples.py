"""`ithaca samples`."""


def samples(source: str, overrides: list[str], step: int) -> None:
    raise NotImplementedError
