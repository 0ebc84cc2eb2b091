"""The settings that a project keeps in its repository: `[tool.safetensorops]` in pyproject.toml."""

from __future__ import annotations

import json
import os
import stat
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensorops._findings import settings
from safetensorops._findings.ignores import ALL, Ignores
from safetensorops._findings.interruptions import is_interruption, tolerating
from safetensorops._findings.settings import Options, SettingsError

VARIABLE = "SAFETENSOROPS_CONFIG"

_FILE_NAME = "pyproject.toml"
_KEYS = ("policy", "strict", "rules", "plugins", "per-file-ignores")


class Project(NamedTuple):
    file: Path | None = None
    options: Options = Options()
    plugins: tuple[str, ...] = ()
    ignores: Ignores = Ignores("", {})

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
        return _read_named(Path(named))
    for folder in (*_starting_points(), *folders):
        for file in (parent / _FILE_NAME for parent in (folder, *folder.parents)):
            if (table := _table_in(file)) is not None:
                return _project(file, table)
    return Project()


def _starting_points() -> Iterator[Path]:
    with tolerating(OSError):  # the working directory may have been deleted
        yield Path.cwd()
    script = getattr(sys.modules.get("__main__"), "__file__", None) or getattr(sys, "argv", [""])[0]
    if script.endswith(".py") and os.path.basename(script) != "__main__.py" and os.path.isfile(script):
        yield Path(os.path.realpath(script)).parent


def _table_in(file: Path) -> Any:
    """A file that holds nothing of ours is none of our business, even if it is broken."""
    text = ""
    with tolerating(OSError):
        if file.is_file() and not _is_planted(file):
            text = _text_of(file)
    if "safetensorops" not in text:
        return None
    try:
        return _our_table(_parsed(file, text))
    except SettingsError:
        if "tool.safetensorops" in text:
            raise
        return None


def _is_planted(file: Path) -> bool:
    """Anyone can leave a file in /tmp, and it could name a plugin."""
    if not hasattr(os, "geteuid") or file.lstat().st_uid in (0, os.geteuid()):
        return False
    shared = stat.S_IWOTH | stat.S_ISVTX
    return file.parent.stat().st_mode & shared == shared


def _read_named(file: Path) -> Project:
    try:
        document = _parsed(file, _text_of(file))
    except OSError as error:
        if is_interruption(error):
            raise
        raise SettingsError(f"{VARIABLE}: cannot read {file} ({error.strerror})") from None
    table = _our_table(document)
    if table is None and (file.name == _FILE_NAME or "tool" in document):
        raise SettingsError(f"{VARIABLE}: {file} has no [tool.safetensorops] table")
    return _project(file, document if table is None else table)


def _text_of(file: Path) -> str:
    data = file.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


@lru_cache(maxsize=4)  # each install() reads the file, which has seldom changed
def _parsed(file: Path, text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {error}") from None


def _our_table(document: dict[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("safetensorops") if isinstance(tools, dict) else None


def _project(file: Path, table: Any) -> Project:
    try:
        for key in _table("tool.safetensorops", table, "[tool.safetensorops]"):
            if key not in _KEYS:
                raise ValueError(settings.unknown("key", key, _KEYS))
        rules = _table("rules", table.get("rules", {}), '{ pool-arguments = "off" }')
        options = settings.from_arguments(
            _word(table.get("policy")), table.get("strict"), {_word(name): _word(word) for name, word in rules.items()}
        )
        patterns = _table("per-file-ignores", table.get("per-file-ignores", {}), '{ "vendor/*" = ["pool-arguments"] }')
        ignored = {pattern: set(map(_word, _names(pattern, names))) for pattern, names in patterns.items()}
        return Project(file, options, _names("plugins", table.get("plugins", [])), Ignores(str(file.parent), ignored))
    except (TypeError, ValueError) as error:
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
