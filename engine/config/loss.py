"""The `loss` section."""

from collections.abc import Mapping
from typing import Any, cast

from pydantic import ConfigDict, ModelWrapValidatorHandler, create_model, model_validator
from pydantic.fields import FieldInfo

from ...models.loss_terms import LOSS_TERMS, LossTerm
from ...models.settings import Settings


class LossConfig(Settings):
    """Terms that [plugins](plugins.md) add to the training loss. Each is a section, or `true` or `false`."""

    model_config = ConfigDict(extra="allow")

    @property
    def terms(self) -> dict[str, LossTerm]:
        return self.model_extra or {}

    @classmethod
    def accepted_fields(cls) -> dict[str, FieldInfo]:
        return {
            name: FieldInfo.from_annotated_attribute(cast(Any, term | None), None)
            for name, term in LOSS_TERMS.all().items()
        }

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        for name in values:
            LOSS_TERMS.find(name, "the term")

    @model_validator(mode="wrap")
    @classmethod
    def _build_terms(cls, values: Any, handler: ModelWrapValidatorHandler["LossConfig"]) -> "LossConfig":
        if not (isinstance(values, dict) and values):
            return handler(values)
        given = {name: {} if keys is True else keys for name, keys in values.items() if keys not in (None, False)}
        fields: Any = {name: (LOSS_TERMS.find(name, "the term"), ...) for name in sorted(given)}
        return handler(dict(create_model("terms", **fields).model_validate(given)))
