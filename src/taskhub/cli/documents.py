"""Reading a YAML or TOML file as lists and mappings of text.

Values stay as they were written, as after a flag. YAML's own guesses would make an environment
variable of 1.10 into 1.1, of 010 into 8, and of NO into false.
"""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

import yaml

from taskhub.errors import Invalid

_TAG = "tag:yaml.org,2002:"


def read(path: Path) -> object:
    if (suffix := path.suffix.lower()) not in (".yml", ".yaml", ".toml"):
        raise Invalid("the name must end in .yml, .yaml or .toml")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".toml":
            return _as_text(tomllib.loads(text, parse_float=str))
        return yaml.load(text, _Loader)
    except OSError as error:
        raise Invalid(error.strerror) from None
    except UnicodeError:
        raise Invalid("this is not UTF-8 text") from None
    except yaml.MarkedYAMLError as error:  # whose own message quotes the line, passwords and all
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Invalid(line + ", ".join(filter(None, (error.context, error.problem)))) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Invalid(str(error).partition("\n")[0]) from None


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}null":
                raise yaml.MarkedYAMLError(None, None, "a key must be a name", key.start_mark)
            if key.value in seen:
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return node


for _kind in ("bool", "int", "float", "timestamp", "binary", "value"):
    _Loader.add_constructor(_TAG + _kind, yaml.SafeLoader.yaml_constructors[f"{_TAG}str"])


def _as_text(value: object) -> object:
    match value:
        case dict():
            return {key: _as_text(each) for key, each in value.items()}
        case list():
            return [_as_text(each) for each in value]
        case bool():
            return str(value).lower()
    return str(value)
