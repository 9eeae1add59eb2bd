"""Sections of the config, and the registries through which a family, an optimizer and so on bring keys of their own."""

import copy
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, model_validator
from pydantic.fields import FieldInfo

from .plugins import load_plugins

Size = Annotated[int, Field(gt=0, le=2**24)]
T = TypeVar("T")
S = TypeVar("S", bound="Settings")


class Settings(BaseModel):
    """A section of the config: unknown keys are refused, and each field's docstring is its documentation."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def accepted_fields(cls) -> dict[str, FieldInfo]:
        """Returns every key that the section may have, with any of the plugins that are registered."""
        return cls.model_fields

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        """Raises a `ValueError` if `values` name something that is not registered."""


class ByValue(Generic[S]):
    """Settings as the key of a cache. They can change, so it goes by their values at this moment."""

    def __init__(self, settings: S) -> None:
        self.settings, self._key = settings, settings.model_dump_json()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


class Registry(Generic[S]):
    """The subclasses of `base` that a config can name. Those that come with Ithaca are in the package `built_in`."""

    everyone: ClassVar[list["Registry[Any]"]] = []

    def __init__(self, kind: str, base: type[S], built_in: str | None = None) -> None:
        self.kind, self.base, self._built_in = kind, base, built_in
        self._classes: dict[str, type[S]] = {}
        self.everyone.append(self)

    def add(self, name: str, cls: type[S]) -> None:
        self._load_built_in()
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"{name!r} cannot name a {self.kind}; use small letters, digits and _")
        if taken := self._classes.get(name):
            raise ValueError(f"the {self.kind} {name} is registered already, by {taken.__module__}; rename one")
        self._classes[name] = cls

    def all(self) -> dict[str, type[S]]:
        self._load_built_in()
        load_plugins()
        return self._classes

    def find(self, name: Any, key: str) -> type[S]:
        if not isinstance(name, str) or name.lower() not in self.all():
            known = f"one of {', '.join(sorted(self.all()))}" if self.all() else f"a registered {self.kind}"
            way_out = "if a plugin has it, install that, or give it with --plugin"
            if isinstance(name, str) and (text_model := f"{name.lower()}_text") in self.all():
                way_out = f"its language model is {text_model}"
            raise ValueError(f"{key}={str(name)[:100]!r} is not {known}; {way_out}")
        return self._classes[name.lower()]

    def name_of(self, cls: type) -> str | None:
        """Returns the name of `cls`, or of its nearest registered ancestor."""
        names = {registered: name for name, registered in self.all().items()}
        return next((names[each] for each in cls.__mro__ if each in names), None)

    def _load_built_in(self) -> None:
        package, self._built_in = self._built_in, None
        if package:
            for module in pkgutil.iter_modules(getattr(import_module(package), "__path__", [])):
                import_module(f"{package}.{module.name}")


def register(name: str) -> Callable[[type[S]], type[S]]:
    """Lets a config name the decorated class: a family, sublayer, loss term, optimizer, schedule or data source."""
    if not isinstance(name, str):
        raise TypeError('`register` needs a name, as in @register("my_name")')

    def add(cls: type[S]) -> type[S]:
        if lacking := cls.__abstractmethods__:
            raise TypeError(f"{cls.__name__} needs the method `{min(lacking)}`")
        registry = next((each for each in Registry.everyone if issubclass(cls, each.base)), None)
        if registry is None:
            raise TypeError(f"{cls.__name__} cannot be registered, since it derives from nothing that Ithaca can use")
        registry.add(name, cls)
        return cls

    return add


class _ValidatesOnCall(type(BaseModel)):
    def __call__(cls: type[T], **values: Any) -> T:  # pyright: ignore[reportGeneralTypeIssues]
        """Pydantic's `__init__` cannot change the class of what it makes."""
        return cls.model_validate(values)  # pyright: ignore[reportAttributeAccessIssue]


class OpenSettings(Settings, metaclass=_ValidatesOnCall):
    """A section in which some keys name registered classes. It becomes a subclass of those, and so gains their keys."""

    registries: ClassVar[dict[str, Registry[Any]]] = {}  # Each is under the key that names its entry.
    synonyms: ClassVar[tuple[str, ...]] = ()  # These are the registered classes' names for one thing.

    @classmethod
    def accepted_fields(cls) -> dict[str, FieldInfo]:
        fields = dict(cls.model_fields)
        for name, field in (pair for each in cls._registered() for pair in each.model_fields.items()):
            if name not in cls.model_fields:
                known: Any = copy.copy(fields.get(name, field))
                if known.annotation != field.annotation:
                    known.annotation |= field.annotation
                known.description = known.description or field.description  # A new default need not repeat it.
                fields[name] = known
        return fields

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        cls._class_for(cls._names(values))

    @classmethod
    def fields_for(cls, values: Mapping[str, Any]) -> dict[str, FieldInfo]:
        """Returns the keys that the section has with the classes that `values` name."""
        return cls._class_for(cls._names(values)).model_fields

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy. If `changes` name another class, the keys that it lacks are dropped."""
        values = dict(self) | changes
        other = self._section().model_validate({key: values[key] for key in self.fields_for(values) if key in values})
        other.model_fields_set.intersection_update(self.model_fields_set | changes.keys())
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """The class may have been made at run time, so it is found again by its names."""
        return _blank, (self._section(), self._names(dict(self))), self.__getstate__()

    @classmethod
    def _registered(cls) -> Iterable[type[Settings]]:
        return (each for registry in cls.registries.values() for each in registry.all().values())

    @classmethod
    def _names(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        names = {
            key: values.get(key, registry.name_of(cls) or cls.model_fields[key].default)
            for key, registry in cls.registries.items()
        }
        return {key: name.lower() if isinstance(name, str) else name for key, name in names.items()}

    @classmethod
    def _section(cls) -> Any:
        """Returns `cls` without the registered classes that it derives from."""
        registered = (registry.base for registry in cls.registries.values() if registry.name_of(cls))
        return cls.__dict__.get("__section__") or next(registered, cls)

    @classmethod
    def _class_for(cls, names: dict[str, Any]) -> Any:
        return _joined(*(cls.registries[key].find(name, key) for key, name in names.items()), cls._section())

    @model_validator(mode="wrap")
    @classmethod
    def _become_what_is_named(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return handler(values)
        names = cls._names(values)
        if (named := cls._class_for(names)) is not cls:
            return named.model_validate(values)
        if foreign := sorted(values.keys() & cls._section().accepted_fields().keys() - cls.model_fields.keys()):
            chosen = " and ".join(f"{key}={name}" for key, name in names.items())
            own = [key for key in cls.synonyms if key in cls.model_fields and foreign[0] in cls.synonyms]
            raise ValueError(f"{foreign[0]} has no effect with {chosen}; {f'call it {own[0]}' if own else 'remove it'}")
        return handler(values | names)


@cache
def _joined(*classes: Any) -> Any:
    first, section = classes[0], classes[-1]
    if all(issubclass(first, other) for other in classes):
        return first
    own = Counter(key for each in classes[:-1] for key in each.model_fields.keys() - section.model_fields.keys())
    if shared := [key for key, count in own.items() if count > 1]:
        raise ValueError(
            f"{' and '.join(each.__name__ for each in classes[:-1])} both have a key {shared[0]}; rename one"
        )
    namespace = {"__module__": section.__module__, "__doc__": section.__doc__, "__section__": section}
    return type(section)(section.__name__, classes, namespace)


def _blank(section: type[OpenSettings], names: dict[str, Any]) -> OpenSettings:
    named = section._class_for(names)
    return named.__new__(named)
