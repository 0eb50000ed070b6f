"""What all config sections share: checked assignment, other spellings as attributes, and a record of assignments."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from perf_recipes.config.values import conform, copied
from perf_recipes.errors import UnknownKeyError

if TYPE_CHECKING:
    from perf_recipes.config.container import ConfigContainer


class Section:
    """A group of fields. Assigning a wrong type or a misspelt name fails on the line that does it."""

    __slots__ = ("_owner",)
    NAME: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def update(self, **values: Any) -> None:
        """Assign several fields."""
        for name, value in values.items():
            setattr(self, name, value)

    def _container(self) -> "ConfigContainer | None":
        return getattr(self, "_owner", None)

    def _container_for(self, name: str) -> "ConfigContainer":
        owner = None if name.startswith("_") else self._container()
        if owner is None:
            raise UnknownKeyError(f"{type(self).__name__} has no field {name!r}.", [f"{self.NAME}.{name}"])
        return owner

    @classmethod
    def _from_values(cls, values: dict[str, Any]) -> Self:
        """They come from another section, which has checked them."""
        self = object.__new__(cls)
        for name, value in (values | {"_owner": None}).items():
            object.__setattr__(self, name, value)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle the values alone, without the container that holds this section."""
        return self._from_values, ({name: getattr(self, name) for name in self.__dataclass_fields__},)

    def __deepcopy__(self, memo: object) -> Self:
        return self._from_values(copied(self.__reduce__()[1][0]))

    if not TYPE_CHECKING:  # Hidden from type checkers, so that they go on rejecting misspelt attributes.

        def __getattr__(self, name):
            return self._container_for(name).get(f"{self.NAME}.{name}")

        def __setattr__(self, name, value):
            key = f"{self.NAME}.{name}"
            if name not in self.__dataclass_fields__:
                self._container_for(name).set(key, value)
                return
            object.__setattr__(self, name, conform(key, value, self.__dataclass_fields__[name].type))
            if (owner := self._container()) is not None:
                owner._assigned.add(key)


@dataclass(slots=True, kw_only=True)
class MegatronSection(Section):
    """A section that becomes a Megatron-Core config, and so takes that class's other fields too."""

    _undeclared: dict[str, Any] = field(default_factory=dict)
