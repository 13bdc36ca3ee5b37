"""Reads a YAML config file."""

import re
from pathlib import Path
from typing import Any

import yaml

from shoal.configs.errors import StartupError, first_line

FORMAT_VERSION = 1


class _ConfigLoader(yaml.SafeLoader):
    """Leaves scalars as text, as flags are, so a key such as 0123 or `no` is not read as 83 or false."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(~|null|Null|NULL)$"), list("~nN"))
_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def read_config_file(path: Path) -> dict[str, Any]:
    """Returns the file's settings, not yet validated. A bad file raises StartupError, which quotes no value."""
    try:
        content = yaml.load(path.read_bytes(), _ConfigLoader) or {}  # from bytes, so a byte order mark is understood
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path}{line}: {_without_values(error.problem or '')}") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not UTF-8 text: {first_line(error)}") from None
    except (ValueError, KeyError, AttributeError):  # from a tag such as !!int, with the value in the message
        raise StartupError(f"{path} has a value that does not fit its !! tag") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold `key: value` lines")
    return pop_format_version(content, str(path))


def _without_values(problem: str) -> str:
    """Removes a value from YAML's error message.

    An unquoted API key that begins with * or ! is read as an alias or a tag, which the message would show.
    """
    return re.sub(
        r"(alias|tag|handle|anchor) ['\"].*", r"\1; put a value that begins with *, ! or & in quotes", problem
    )


def pop_format_version(content: dict[str, Any], source: str) -> dict[str, Any]:
    """Removes `version` from the content and returns the rest. Raises StartupError if it is another version."""
    version = str(content.pop("version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise StartupError(f"{source} has format version {version}; this release reads version {FORMAT_VERSION}")
    return content
