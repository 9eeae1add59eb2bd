"""`ithaca verify`."""


def verify(source: str, overrides: list[str], nproc: int | None) -> None:
    raise NotImplementedError
