"""Whole numbers with the suffixes that people use."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _with_suffix(units: dict[str, int]) -> BeforeValidator:
    def parse(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"expected a number, not {str(value).lower()}")
        if not (isinstance(value, str) and (match := re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?([A-Za-z])", value))):
            return value
        if match[2].upper() not in units:
            raise ValueError(f"{value} has an unknown suffix; use one of {', '.join(units)}")
        return Decimal(match[1]) * units[match[2].upper()]

    return BeforeValidator(parse)


# As people speak: a 128K context and a 4M batch are powers of two, a 15T-token budget is a power of ten.
Length = Annotated[int, _with_suffix({"K": 2**10, "M": 2**20}), Field(gt=0, le=2**30)]
Count = Annotated[int, _with_suffix({"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}), Field(ge=0, lt=2**63)]
PositiveCount = Annotated[Count, Field(gt=0)]
