"""What all config sections share: checked assignment, other spellings as attributes, and a record of assignments."""

from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from perf_recipes.config.idioms import plain_value
from perf_recipes.config.values import conform, copied
from perf_recipes.errors import UnknownKeyError

if TYPE_CHECKING:
    from perf_recipes.config.container import ConfigContainer


class _TakesOtherSpellings(type):
    if not TYPE_CHECKING:

        def __call__(cls, **values):
            defaults = {
                name: spec.default_factory() if spec.default is MISSING else spec.default
                for name, spec in cls.__dataclass_fields__.items()
            }
            section = cls._from_values(defaults | {name: one for name, one in values.items() if name.startswith("_")})
            section.update(**{name: one for name, one in values.items() if not name.startswith("_")})
            return section


class Section(metaclass=_TakesOtherSpellings):
    """A group of fields. Assigning a wrong type or a misspelt name fails on the line that does it."""

    __slots__ = ("_given", "_owner")
    _given: dict[str, Any]
    """What was assigned, in any spelling, before the section joined a container."""
    NAME: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def update(self, **values: Any) -> None:
        """Assign several fields."""
        for name, value in values.items():
            setattr(self, name, value)

    def _container(self) -> "ConfigContainer | None":
        return getattr(self, "_owner", None)

    @classmethod
    def _from_values(cls, values: dict[str, Any]) -> Self:
        """They are defaults, or come from another section, which has checked them."""
        self = object.__new__(cls)
        for name, value in (values | {"_owner": None, "_given": values.get("_given", {})}).items():
            object.__setattr__(self, name, value)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle the values alone, without the container that holds this section."""
        return self._from_values, ({name: getattr(self, name) for name in (*self.__dataclass_fields__, "_given")},)

    def __deepcopy__(self, memo: object) -> Self:
        return self._from_values(copied(self.__reduce__()[1][0]))

    if not TYPE_CHECKING:  # Hidden from type checkers, so that they go on rejecting misspelt attributes.

        def __getattr__(self, name):
            if not name.startswith("_") and (owner := self._container()) is not None:
                return owner.get(f"{self.NAME}.{name}")
            if not name.startswith("_") and name in self._given:
                return self._given[name]
            raise UnknownKeyError(f"{type(self).__name__} has no field {name!r}.", [f"{self.NAME}.{name}"])

        def __setattr__(self, name, value):
            key, spec = f"{self.NAME}.{name}", self.__dataclass_fields__.get(name)
            if (owner := self._container()) is not None:
                owner.set(key, value)
            elif spec:
                object.__setattr__(self, name, conform(key, plain_value(key, value), spec.type))
                self._given[name] = getattr(self, name)
            else:
                from perf_recipes.config.container import ConfigContainer

                ConfigContainer().set(key, value)  # only to check it
                self._given[name] = value


@dataclass(slots=True, kw_only=True)
class MegatronSection(Section):
    """A section that becomes a Megatron-Core config, and so takes that class's other fields too."""

    _undeclared: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class ValidationConfig(Section):
    """Megatron-Bridge's place for `train.eval_interval` and `train.eval_iters`. It stores nothing of its own."""

    NAME = "validation"
