"""A config on its way from recipe to run, with the record of who set what."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.container import canonical_key, canonical_setting
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError

if TYPE_CHECKING:
    from perf_recipes.resolve.conflicts import Conflict

_IN_CODE = "an assignment in code"
_USUAL_BACKEND = ("target.backend", "nvidia")  # which a config that names none is resolved for


@dataclass(frozen=True, slots=True)
class Adaptation:
    """An inherited value that was changed, and why."""

    key: str
    old: Any
    new: Any
    why: str

    def as_json(self) -> dict[str, Any]:
        """The entry of `adapted` in `--json` output."""
        return {"key": self.key, "from": self.old, "to": self.new, "why": self.why}


class Resolution:
    """The config being resolved. Between stages, anything assigned on `config` counts as typed.

    Attributes:
        config: The config as it now stands.
        original: The recipe as it was loaded.
        typed: For each key that the user set, the flag or override that set it.
        notes: Things to tell the user that are not changes of one key.
        saved: Whether the recipe is a saved config, whose defaults have already been chosen.
        exported: The exported environment variables that the config has a value for.
        dense_layers: `--first_k_dense_replace`, which can be applied only once the depth is final.
        hf_model: `--hf-model`, which is read once its revision is final.
        saving: `-cps true`, which asks for checkpoints without saying where or how often.
        force: `--force`, under which the checks' errors become warnings.
    """

    def __init__(self, config: ConfigContainer, saved: bool = False) -> None:
        self.config = config
        self.original = config.copy()
        self.typed: dict[str, str] = {}
        self.notes: list[str] = []
        self.saved = saved
        self.exported: dict[str, str] = {}
        self.dense_layers: int | None = None
        self.hf_model: str | None = None
        self.saving = False
        self.force = False
        self._before_deriving: tuple[Resolution, dict[str, Any]] | None = None
        self._adapted: dict[str, Adaptation] = {}
        self._shell: dict[str, str] = {}
        self._implied: list[Adaptation] = []
        self._settled: dict[str, Conflict] = {}
        self._spellings: dict[str, str] = {}
        self.mark()

    @property
    def adapted(self) -> list[Adaptation]:
        """The net change to each inherited value. What the untouched recipe needs in order to run is not a change."""
        return [
            one for one in self._adapted.values() if one not in self._implied and (one.key, one.new) != _USUAL_BACKEND
        ]

    def is_typed(self, key: str) -> bool:
        """Whether the user set `key`, in any spelling."""
        return canonical_key(key) in self.typed

    def changed(self, *keys: str) -> bool:
        """Whether any of `keys` now differs from the recipe."""
        return any(self.config.get(key) != self.original.get(key) for key in keys)

    def adapt(self, key: str, value: object, why: str) -> bool:
        """Change an inherited value and record why. A typed one is left alone. Returns whether it changed."""
        key, value = canonical_setting(key, value)
        current = self.config.get(key)
        if key in self.typed or current == value:
            return False
        earlier = self._adapted.pop(key, None)
        old = earlier.old if earlier else current
        if old != value:
            self._adapted[key] = Adaptation(key, old, value, why)
        self.config.set(key, value)
        return True

    def set_typed(self, key: str, value: object, flag: str | None = None) -> None:
        """Set a value from the command line. Repeating an override replaces it; two spellings must agree."""
        home, stored = canonical_setting(key, value)
        spelling = flag or key
        text = f"{flag} {show(value)}" if flag else f"{key}={show(value)}"
        if self._spellings.get(home, spelling) != spelling and self.config.get(home) != stored:
            raise ConfigError(f"{self.typed[home]} and {text} both set {home}, and disagree. Keep one.", [home])
        self.config.set(home, stored)
        self.typed[home] = text
        self._spellings[home] = spelling
        self._adapted.pop(home, None)

    def spelling(self, key: str) -> str:
        """The flag or key by which the command line set `key`, or else `key` itself."""
        return self._spellings.get(key, key)

    def mark(self) -> None:
        """End a stage: only what is assigned from here on will count as typed."""
        self.config._take_assigned()
        self._marked = self.config.flat(aliases=False)

    def absorb_assignments(self) -> None:
        """Begin a stage: count as typed whatever was assigned, or edited in place, since the last one."""
        now = self.config.flat(aliases=False)
        edited = {key for key in now.keys() | self._marked.keys() if now.get(key) != self._marked.get(key)}
        for key in sorted(edited | self.config._take_assigned()):
            if key in self._adapted and self._adapted[key].new == now.get(key):
                continue  # The hook called `adapt`.
            if key in self._spellings and key in edited:
                self.notes.append(f"{_IN_CODE.capitalize()} sets {key}={show(now.get(key))} after {self.typed[key]}.")
                del self._spellings[key]
            if key not in self._spellings:
                self.typed[key] = _IN_CODE
            self._adapted.pop(key, None)
        self._marked = now
