"""A config on its way from recipe to run, with the record of who set what."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.container import canonical_key, canonical_setting
from perf_recipes.config.idioms import settings_of
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError

if TYPE_CHECKING:
    from perf_recipes.resolve.conflicts import Conflict
    from perf_recipes.resolve.recipe_file import FileRecipe

IN_CODE = "an assignment in code"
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
    """The config being resolved. What its user assigned, before or between the stages, counts as typed.

    Attributes:
        config: The config as it now stands.
        original: The recipe, without those assignments.
        typed: For each key that the user set, the flag or override that set it.
        notes: Things to tell the user that are not changes of one key.
        saved: Whether the recipe is a saved config, whose defaults have already been chosen.
        exported: The exported environment variables that the config has a value for.
        dense_layers: `--first_k_dense_replace`, which can be applied only once the depth is final.
        hf_model: `--hf-model`, which is read once its revision is final.
        saving: `-cps true`, which asks for checkpoints without saying where or how often.
        force: `--force`, under which the checks' errors become warnings.
    """

    config: ConfigContainer
    original: ConfigContainer
    typed: dict[str, str]
    notes: list[str]

    def __init__(self, config: ConfigContainer, saved: bool = False) -> None:
        self.config = config
        self.original = config.copy()
        self.typed = {}
        self.notes = []
        self.saved = saved or config._log.resolved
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
        self._file: FileRecipe | None = None
        for key, edit in config._edits().items():
            canonical_setting(key, config.get(key))  # What was changed in place has not been checked yet.
            self.original.set(key, edit.was)
            if not edit.follows:
                self.typed[key] = IN_CODE
            elif edit.was != config.get(key):
                self._adapted[key] = Adaptation(key, edit.was, config.get(key), edit.follows)
        self.original._inherit_all(self.saved)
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
        text = f"{flag} {show(value)}" if flag else f"{key}={show(value)}"
        for name, one, follows in settings_of(key, value):
            if follows:
                self.adapt(name, one, follows)
            else:
                self._type(*canonical_setting(name, one), flag or key, text)

    def _type(self, home: str, stored: object, spelling: str, text: str) -> None:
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
        edits = self.config._edits()
        for key in sorted(edited | self.config._take_assigned()):
            if key in edits and (why := edits[key].follows):  # It came with a precision's name.
                self.config.set(key, self._marked.get(key, edits[key].was))
                self.adapt(key, now.get(key), why)
                continue
            if key in self._adapted and self._adapted[key].new == now.get(key):
                continue  # The hook called `adapt`.
            if key in self._spellings and key in edited:
                self.notes.append(f"{IN_CODE.capitalize()} sets {key}={show(now.get(key))} after {self.typed[key]}.")
                del self._spellings[key]
            if key not in self._spellings:
                self.typed[key] = IN_CODE
            self._adapted.pop(key, None)
        self._marked = self.config.flat(aliases=False)


def begin_stage(subject: Resolution | ConfigContainer) -> Resolution:
    """The resolution to go on with. A config is copied, and so left alone."""
    if isinstance(subject, ConfigContainer):
        return Resolution(subject.copy())
    subject.absorb_assignments()
    return subject
