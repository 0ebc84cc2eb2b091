"""The settings that a project keeps in its repository: `[tool.safetensorops]` in pyproject.toml."""

from __future__ import annotations

import logging
import os
import stat
import sys
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensorops._findings import job, limits, settings
from safetensorops._findings.ignores import ALL, Ignores
from safetensorops._findings.interruptions import is_interruption, tolerating
from safetensorops._findings.job import Reading
from safetensorops._findings.reports import identity
from safetensorops._findings.settings import Options, SettingsError
from safetensorops._findings.wording import printable

VARIABLE = "SAFETENSOROPS_CONFIG"

_FILE_NAME = "pyproject.toml"
_KEYS = ("policy", "strict", "repair", "rules", "plugins", "per-file-ignores")

logger = logging.getLogger("safetensorops")


class Project(NamedTuple):
    reading: Reading = Reading("", None, None, [], [])
    options: Options = Options()
    plugins: tuple[str, ...] = ()
    ignores: Ignores = Ignores("", {})

    @property
    def file(self) -> Path | None:
        return Path(self.reading.file) if self.reading.file else None

    @property
    def rule_names(self) -> list[str]:
        return [*dict(self.options.rules), *sorted(self.ignores.rules - {ALL})]

    def check_rule_names(self, known: Collection[str]) -> None:
        settings.check_rule_names(self.rule_names, known, self.file)


def find(*folders: Path) -> Project:
    """Read the file that the variable names, or the nearest that has our table. Mistakes raise SettingsError."""
    if named := os.environ.get(VARIABLE, "").strip():
        # For children too, which may start in another directory.
        named = os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(named))
    inherited = job.inherited()
    if inherited is not None and inherited.named != named:
        inherited = None
    if inherited is not None and (named or inherited.holds_everywhere or identity.is_worker()):
        return _project(inherited)
    return _project(_read_named(Path(named)) if named else _search(folders, inherited))


def main_script() -> str | None:
    """The file of the main module. A spawned worker knows only its parent's arguments at first."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or [*getattr(sys, "argv", ()), ""][0]
    return script if not script.startswith("-") and os.path.isfile(script) else None


def owners_of(path: str | Path) -> list[int]:
    """The user who owns a file, and the one who owns the link to it."""
    return [os.stat(path).st_uid, os.lstat(path).st_uid]


def _search(folders: tuple[Path, ...], inherited: Reading | None) -> Reading:
    """A file at which an ancestor of this process has looked is taken as it was then."""
    passed: list[str] = []
    for folder in (*_starting_points(), *folders):
        for file in (parent / _FILE_NAME for parent in (folder, *folder.parents)):
            if inherited is not None and inherited.file == str(file):
                return inherited
            if str(file) not in passed:
                is_settled = inherited is not None and str(file) in inherited.passed
                if not is_settled and (table := _table_in(file)) is not None:
                    return Reading("", str(file), table, owners_of(file), passed)
                passed.append(str(file))
    return Reading("", None, None, [], passed)


def _starting_points() -> Iterator[Path]:
    with tolerating(OSError):  # the working directory may have been deleted
        yield Path.cwd()
    if (script := main_script()) and script.endswith(".py") and os.path.basename(script) != "__main__.py":
        yield Path(os.path.realpath(script)).parent


def _table_in(file: Path) -> Any:
    """A file that holds nothing of ours is none of our business, even if it is broken."""
    data = b""
    with tolerating(OSError):
        if file.is_file():
            if _is_planted(file):
                _log_if_ours(file)
                return None
            data = _content_of(file)
    letters = data.replace(b"\0", b"")  # our table in UTF-16 must be refused, not overlooked
    if b"safetensorops" not in letters:
        return None
    try:
        return _our_table(_parsed(file, data))
    except SettingsError:
        if b"tool.safetensorops" in letters:
            raise
        return None


def _is_planted(file: Path) -> bool:
    """Anyone can leave a file in /tmp, and it could switch the guards off."""
    if not hasattr(os, "geteuid") or file.lstat().st_uid in (0, os.geteuid()):
        return False
    shared = stat.S_IWOTH | stat.S_ISVTX
    return file.parent.stat().st_mode & shared == shared


@cache
def _log_if_ours(planted: Path) -> None:
    with tolerating(limits.TooLargeError):
        if b"tool.safetensorops" in limits.read_bytes(planted, limits.SETTINGS_FILE):
            logger.warning("%s is passed over, as it is another user's and in a shared folder", printable(str(planted)))


def _read_named(file: Path) -> Reading:
    try:
        document = _parsed(file, _content_of(file))
    except OSError as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{VARIABLE}: cannot read {file} ({error.strerror})") from None
    table = _our_table(document)
    if table is None and (file.name == _FILE_NAME or "tool" in document):
        raise SettingsError(f"{VARIABLE}: {file} has no [tool.safetensorops] table")
    return Reading(str(file), str(file), document if table is None else table, [], [])


def _content_of(file: Path) -> bytes:
    try:
        return bytes(limits.read_bytes(file, limits.SETTINGS_FILE))
    except limits.TooLargeError as error:
        raise SettingsError(f"{error} for a settings file") from None


@lru_cache(maxsize=4)  # each install() reads the file, which has seldom changed
def _parsed(file: Path, data: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        if is_interruption(error):
            raise
        hint = "; save it as UTF-8" if isinstance(error, UnicodeError) or b"\0" in data else ""
        raise SettingsError(f"{file} is not valid TOML: {error}{hint}") from None


def _our_table(document: dict[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("safetensorops") if isinstance(tools, dict) else None


def _project(reading: Reading) -> Project:
    if reading.file is None:
        return Project(reading)
    file, table = Path(reading.file), reading.table
    try:
        for key in _table("tool.safetensorops", table, "[tool.safetensorops]"):
            if key not in _KEYS:
                raise ValueError(settings.unknown("key", key, _KEYS))
        rules = _table("rules", table.get("rules", {}), '{ pool-arguments = "off" }')
        rules = {_word(name): _word(word) for name, word in rules.items()}
        options = settings.from_arguments(_word(table.get("policy")), table.get("strict"), rules, table.get("repair"))
        patterns = _table("per-file-ignores", table.get("per-file-ignores", {}), '{ "vendor/*" = ["pool-arguments"] }')
        ignored = {pattern: set(map(_word, _names(pattern, names))) for pattern, names in patterns.items()}
        plugins = _names("plugins", table.get("plugins", []))
        return Project(reading, options, plugins, Ignores(str(file.parent), ignored))
    except (TypeError, ValueError, RecursionError) as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{file}: {error}") from None


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _table(key: str, value: object, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a table, as in {example}, not {value!r}")
    return value


def _names(key: str, value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        hint = "; a key with a dot in it needs quotes" if isinstance(value, dict) else ""
        raise ValueError(f"{key!r} must be a list of names, not {value!r}{hint}")
    return tuple(name.strip() for name in names)
