"""Build options from a YAML job file or plain data, naming any key or value that is invalid."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, get_origin
lazy from difflib import get_close_matches

import msgspec
from msgspec import inspect
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.constructor import SafeConstructor
lazy from ruamel.yaml.error import MarkedYAMLError, YAMLError
lazy from ruamel.yaml.nodes import MappingNode, ScalarNode

from leansvm.config.options import Declaration, JobConfig, Option, get_declarations
from leansvm.errors import InputError, format_list
lazy from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

# A flag that selects a kind of cluster replaces the file's `cluster` section, but for these keys.
_RETAINED_CLUSTER_KEYS = {"scheduler": ("tls", "timeout"), "workers": ("dashboard",)}

_LEGACY_BOOLEANS = {
    spelling: value
    for word, value in {"yes": True, "on": True, "no": False, "off": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_UNRESOLVED_FLOAT = re.compile(r"[-+]?\.\d+[eE]\d+")  # `.5e3`: YAML 1.2 that ruamel.yaml misses


class _LegacyBoolean(str):
    """An unquoted `yes`, `no`, `on` or `off`: text in YAML 1.2, but a boolean in YAML 1.1.

    Job files were once read as YAML 1.1, so the option's type decides which is meant.
    """


def load_job(
    path: Path, overrides: Sequence[str] = (), *, cluster: Mapping[str, Any] | None = None
) -> JobConfig:
    """Read the job file at `path`, and resolve its paths against the file's directory.

    `overrides` are `KEY=VALUE` assignments, with dotted keys and YAML values. `cluster` holds the
    cluster flags by key; `workers` or `scheduler` there replaces the file's cluster.
    """
    logger.info("Loading the job %s", path)
    try:
        data = _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold keys and values, such as model, train and classify")
    for override in overrides:
        _apply_override(data, override)
    if cluster:
        data["cluster"] = _merge_cluster(data.get("cluster"), cluster)
    try:
        job = parse_options(JobConfig, data, directory=path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not (job.train or job.classify):
        raise InputError(f"{path} has neither a train nor a classify section")
    return job


def parse_options[Options](
    options_type: type[Options], data: Mapping[str, Any], *, directory: Path | None = None
) -> Options:
    """Validate `data` against the dataclass `options_type`, and return an instance of it.

    With `directory`, path options and their defaults are resolved against it.
    """
    return _convert_section(options_type, data, "", directory)


def resolve_path(value: Any, option: Option, directory: Path) -> Any:
    """Resolve the path or paths in `value` against `directory`, as `option` declares.

    Workers have other working directories, so they need absolute paths. Anything that is not a
    path is returned unchanged, for validation to judge.
    """
    if isinstance(value, list | tuple):
        return [resolve_path(item, option, directory) for item in value]
    if not (option.is_path and isinstance(value, str | os.PathLike)) or value in option.keywords:
        return value
    resolved = Location.parse(value, directory).text
    if option.keeps_trailing_slash and os.fspath(value).endswith("/"):
        return resolved.rstrip("/") + "/"
    return resolved


def _convert_section[Options](
    options_type: type[Options], data: Any, name: str, directory: Path | None
) -> Options:
    """Convert `data` to `options_type`; `name` is its dotted key, and empty at the top level."""
    if not isinstance(data, Mapping):
        raise InputError(f"{name} must hold keys and values, not {data!r}")
    prefix = f"{name}." if name else ""
    declarations = get_declarations(options_type)
    for key in data:
        if key not in declarations:
            raise InputError(f"unknown key {prefix}{key}; {_suggest_key(str(key), declarations)}")
    arguments = {}
    for key, declaration in declarations.items():
        value = data.get(key, declaration.default)
        if value is MISSING:
            raise InputError(f"{prefix}{key} is required")
        if key in data or declaration.option.is_path:
            arguments[declaration.field_name] = _convert_option(
                declaration, value, prefix + key, directory
            )
    return options_type(**arguments)


def _suggest_key(key: str, declarations: Mapping[str, Declaration]) -> str:
    """Return the remedy for the unknown `key`."""
    if matches := get_close_matches(key, declarations, n=1):
        return f"did you mean {matches[0]}?"
    return f"the keys are {format_list(declarations, len(declarations))}"


def _convert_option(declaration: Declaration, value: Any, name: str, directory: Path | None) -> Any:
    """Convert the `value` of one option: a section, a collection of sections, or plain data."""
    section_type, container_type = declaration.section_type, get_origin(declaration.value_type)
    if section_type and container_type is tuple and isinstance(value, list):
        return tuple(
            _convert_section(section_type, item, f"{name}[{index}]", directory)
            for index, item in enumerate(value)
        )
    if section_type and container_type is dict and isinstance(value, dict):
        return {
            str(key): _convert_section(section_type, item, f"{name}.{key}", directory)
            for key, item in value.items()
        }
    if section_type and container_type not in (tuple, dict):
        if value is None:  # an empty section
            return declaration.default
        return _convert_section(section_type, value, name, directory)
    if directory and declaration.option.is_path:
        value = resolve_path(value, declaration.option, directory)
    return _convert_value(declaration, value, name)


def _convert_value(declaration: Declaration, value: Any, name: str) -> Any:
    """Convert a `value` that holds no section."""
    # In untyped arguments, the text "no" would silently count as true.
    accepts_booleans = declaration.value_type in (bool, dict[str, Any])
    try:
        value = _replace_legacy_booleans(value, as_booleans=accepts_booleans)
    except RecursionError:
        raise InputError(f"{name} contains itself, through a YAML alias") from None
    if isinstance(value, dict):
        value = {str(key): item for key, item in value.items()}  # a class code is a YAML integer
    try:
        return msgspec.convert(value, declaration.annotation)
    except msgspec.ValidationError:
        expected = _describe_type(inspect.type_info(declaration.annotation))
        raise InputError(f"{name} cannot be {value!r}; expected {expected}") from None


def _replace_legacy_booleans(value: Any, *, as_booleans: bool) -> Any:
    """Replace each `_LegacyBoolean` in `value` with a `bool` or a `str`; keys are always text."""
    match value:
        case _LegacyBoolean():
            return _LEGACY_BOOLEANS[value] if as_booleans else str(value)
        case list():
            return [_replace_legacy_booleans(item, as_booleans=as_booleans) for item in value]
        case dict():
            keys = _replace_legacy_booleans(list(value), as_booleans=False)
            items = _replace_legacy_booleans(list(value.values()), as_booleans=as_booleans)
            return dict(zip(keys, items, strict=True))
    return value


def _describe_type(info: inspect.Type) -> str:
    """Return the values that the type `info` accepts, as a phrase to follow "expected"."""
    match info:
        case inspect.Metadata():
            return str((info.extra_json_schema or {})["description"])
        case inspect.UnionType():
            members = [member for member in info.types if not isinstance(member, inspect.NoneType)]
            return " or ".join(map(_describe_type, members))
        case inspect.LiteralType():
            return " or ".join(map(str, info.values))
        case inspect.IntType() | inspect.FloatType():
            bounds = {"above": info.gt, "from": info.ge, "below": info.lt, "up to": info.le}
            limits = [f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None]
            noun = "an integer" if isinstance(info, inspect.IntType) else "a number"
            return " ".join([noun, *limits])
        case inspect.TupleType():
            return f"a list of {len(info.item_types)} numbers"
        case inspect.VarTupleType():
            return f"a list, each {_describe_type(info.item_type)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text"
        case inspect.DictType() if not isinstance(
            info.value_type, inspect.DataclassType | inspect.AnyType
        ):
            return f"keys, each with {_describe_type(info.value_type)}"
    return "keys and values"


# Overrides from the command line


def _apply_override(data: dict[str, Any], assignment: str) -> None:
    """Apply one `KEY=VALUE` `assignment` to the job's `data`, creating sections as needed."""
    dotted_key, separator, text = assignment.partition("=")
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, such as train.prototypes=4, not {assignment}")
    logger.info("Overriding %s", dotted_key)  # the value may be a secret
    *section_keys, key = dotted_key.strip().split(".")
    for section_key in section_keys:
        if data.get(section_key) is None:
            data[section_key] = {}
        data = data[section_key]
        if not isinstance(data, dict):
            raise InputError(f"--set {dotted_key}: {section_key} is a value, not a section")
    # YAML would read the braces of `{name}.tif` as a mapping.
    is_template = "{" in text and _find_option([*section_keys, key]).is_template
    data[key] = text if is_template else _parse_yaml(text, f"--set {dotted_key}")


def _find_option(keys: Sequence[str]) -> Option:
    """Return the option at the path `keys` of a job, or a blank one if none is declared there."""
    section_type: type | None = JobConfig
    option = Option()
    for key in keys:
        if section_type is None or not (declaration := get_declarations(section_type).get(key)):
            return Option()
        section_type, option = declaration.section_type, declaration.option
    return option


def _merge_cluster(section: Any, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's cluster `section`, overridden by the command line's `flags`."""
    values = section if isinstance(section, dict) else {}
    for flag, retained_keys in _RETAINED_CLUSTER_KEYS.items():
        if flag in flags:
            logger.info("--%s replaces the job's cluster", flag)
            values = {key: values[key] for key in retained_keys if key in values}
    return {**values, **flags}


# YAML


def _parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse `text` as YAML 1.2; `source_name` identifies it in error messages."""

    class Constructor(SafeConstructor):  # local, so that only job files import ruamel.yaml
        def flatten_mapping(self, node: MappingNode) -> None:
            if node.merge is None:  # otherwise it is already flattened, and may repeat merged keys
                _check_unique_keys(node, source_name)
            super().flatten_mapping(node)

    Constructor.add_constructor("tag:yaml.org,2002:str", _construct_text)
    Constructor.add_constructor("tag:yaml.org,2002:timestamp", _construct_text)  # not in YAML 1.2
    parser = YAML(typ="safe", pure=True)  # the C parser implements YAML 1.1
    parser.Constructor = Constructor
    try:
        return parser.load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{source_name}{line} is not valid YAML: {problem}. Quote any value that starts "
            "with * or {"
        ) from None
    except InputError:
        raise
    except (YAMLError, ValueError, AssertionError) as error:  # the last for an unknown %YAML
        raise InputError(f"{source_name} is not valid YAML: {error}") from None


def _check_unique_keys(node: MappingNode, source_name: str) -> None:
    """Refuse a repeated key. ruamel.yaml misses one beside `<<`, and would print both values."""
    lines: dict[str, int] = {}
    for key_node, _ in node.value:
        if not isinstance(key_node, ScalarNode):
            continue
        key, line = key_node.value, key_node.start_mark.line + 1
        if key in lines:
            raise InputError(
                f"{source_name}: the key {key} is given twice, on lines {lines[key]} and {line}"
            )
        lines[key] = line


def _construct_text(constructor: SafeConstructor, node: ScalarNode) -> str | float:
    """Construct a scalar that ruamel.yaml resolved to a string or a timestamp."""
    text: str = constructor.construct_scalar(node)
    is_unquoted = not node.style
    if is_unquoted and text in _LEGACY_BOOLEANS:
        return _LegacyBoolean(text)
    return float(text) if is_unquoted and _UNRESOLVED_FLOAT.fullmatch(text) else text
