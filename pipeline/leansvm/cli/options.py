"""Generate click flags from the option declarations, and collect their values by key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, get_origin

import click
from msgspec import inspect

from leansvm.config.options import Declaration, get_declarations
lazy from leansvm.config.loader import parse_options, resolve_path

type Callback = Callable[..., Any]
type Decorator = Callable[[Callback], Callback]


@dataclass(frozen=True)
class _Flag:
    """The flag `--name`, which sets the option that `declaration` describes.

    `keys` is the option's path in its section. With `is_per_class`, the flag takes `CLASS=VALUE`,
    and the class is a further key before the last, as in `classes.CLASS.colour`.
    """

    name: str
    keys: tuple[str, ...]
    declaration: Declaration
    is_per_class: bool = False

    @property
    def parameter_name(self) -> str:
        """The keyword under which click passes the flag's value."""
        return self.name.replace("-", "_").lower()

    @property
    def takes_pairs(self) -> bool:
        """Whether each occurrence is one `CLASS=VALUE` entry of a mapping."""
        return self.is_per_class or get_origin(self.declaration.value_type) is dict

    def create_decorator(self) -> Decorator:
        """Return the `click.option` for this flag. Its value is None or empty unless given."""
        option, default = self.declaration.option, self.declaration.default
        create_option = partial(click.option, help=_format_help(self.declaration))
        if self.declaration.value_type is bool:
            names = f"--{self.name}/--no-{self.name}" if default else f"--{self.name}"
            return create_option(names, self.parameter_name, is_flag=True, default=None)
        return create_option(
            f"--{self.name}",
            self.parameter_name,
            metavar=option.metavar,
            type=self._parse_argument,
            required=default is MISSING,
            multiple=True,
            callback=None if option.repeatable else get_single_value,
        )

    def store_value(self, value: Any, section: dict[str, Any]) -> None:
        """Store the `value` that click collected at this flag's keys in `section`."""
        option = self.declaration.option
        *section_keys, key = self.keys
        for section_key in section_keys:
            section = section.setdefault(section_key, {})
        if self.is_per_class:
            for class_name, item in value:
                section.setdefault(class_name, {})[key] = item
        elif self.takes_pairs:
            section[key] = dict(value)
        elif option.repeatable and option.keywords and len(value) == 1:
            section[key] = value[0]  # a keyword is valid only alone, not in a list
        else:
            section[key] = value

    def _parse_argument(self, text: str) -> Any:
        """Convert one occurrence's `text` to the plain data that a job file would hold."""
        info = inspect.type_info(self.declaration.annotation)
        if self.takes_pairs:
            return _parse_pair(
                text, info.value_type if isinstance(info, inspect.DictType) else info
            )
        return resolve_path(_parse_value(text, info), self.declaration.option, Path.cwd())


def pass_option_values(options_type: type, parameter_name: str) -> Decorator:
    """Add the flags of the dataclass `options_type` to a command.

    Those that the user gives are passed as `parameter_name`: a dict by key, not yet validated.
    """
    return _add_flags(options_type, parameter_name, lambda values: values)


def pass_options(options_type: type, parameter_name: str) -> Decorator:
    """Add the flags of the dataclass `options_type` to a command.

    A validated instance of `options_type` is passed as `parameter_name`.
    """
    return _add_flags(
        options_type, parameter_name, lambda values: parse_options(options_type, values)
    )


def get_single_value(
    context: click.Context, parameter: click.Parameter, values: Sequence[Any]
) -> Any:
    """Return the one value in `values`, or None; a callback for a flag with `multiple=True`.

    Conflicting values are refused, where click would silently keep the last.
    """
    if any(value != values[0] for value in values[1:]):  # NaN differs even from itself
        raise click.BadParameter("it is given more than once; give it once, with commas in a list")
    return values[0] if values else None


def _add_flags(
    options_type: type, parameter_name: str, convert: Callable[[Mapping[str, Any]], Any]
) -> Decorator:
    """Return a decorator that replaces the flags' arguments with `convert` of their values."""
    flags = list(_generate_flags(options_type))

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def invoke(**arguments: Any) -> Any:
            values: dict[str, Any] = {}
            for flag in flags:
                if (value := arguments.pop(flag.parameter_name)) not in (None, ()):
                    flag.store_value(value, values)
            return command(**arguments, **{parameter_name: convert(values)})

        for flag in reversed(flags):  # as stacked decorators are applied
            flag.create_decorator()(invoke)
        return invoke

    return decorate


def _generate_flags(options_type: type) -> Iterator[_Flag]:
    """Yield a flag for each option of `options_type`, and of the sections nested in it."""
    for key, declaration in get_declarations(options_type).items():
        if declaration.option.file_only:
            continue
        name = declaration.option.flag or key.replace("_", "-")
        if not declaration.section_type:
            yield _Flag(name, (key,), declaration)
            continue
        is_per_class = get_origin(declaration.value_type) is dict
        for flag in _generate_flags(declaration.section_type):
            yield _Flag(f"{name}-{flag.name}", (key, *flag.keys), flag.declaration, is_per_class)


def _format_help(declaration: Declaration) -> str:
    """Return the option's help text, followed by its default if that is informative."""
    option, default = declaration.option, declaration.default
    text = f"{option.help} Repeatable." if option.repeatable else option.help
    if default is False or not isinstance(default, str | int | float):
        return text
    return f"{text} [default: {'yes' if default is True else default}]"


# Parsing follows the declared type, but never validates: text that does not fit is passed on, so
# that flags and job files get the same error message.


def _parse_value(text: str, info: inspect.Type) -> Any:
    """Parse `text` as a mapping, a comma-separated list or a scalar, as the type `info` allows."""
    members = _get_union_members(info)
    accepts_text = any(isinstance(member, inspect.StrType) for member in members)
    for member in members:
        match member:
            case inspect.DictType() if "=" in text:
                return dict(_parse_pair(item, member.value_type) for item in _split_list(text))
            case inspect.TupleType():  # a fixed count of numbers, such as a bounding box
                numbers = [_parse_number(item) for item in _split_list(text)]
                is_numeric = not any(isinstance(number, str) for number in numbers)
                return numbers if is_numeric or not accepts_text else text
            case inspect.VarTupleType() if not accepts_text and ("," in text or len(members) == 1):
                return [_parse_item(item, member.item_type) for item in _split_list(text)]
    return text if accepts_text else _parse_item(text, info)


def _parse_pair(text: str, value_info: inspect.Type) -> tuple[str, Any]:
    """Parse `CLASS=VALUE`, where the value has the type `value_info`."""
    key, separator, value = text.rpartition("=")
    if not separator:
        raise ValueError(f"expected CLASS=VALUE, not {text}")
    return key, _parse_item(value, value_info)


def _parse_item(text: str, info: inspect.Type) -> int | float | str:
    """Parse `text` as a number if the type `info` accepts numbers; otherwise return it."""
    accepts_numbers = any(
        isinstance(member, inspect.IntType | inspect.FloatType)
        or (isinstance(member, inspect.LiteralType) and isinstance(member.values[0], int))
        for member in _get_union_members(info)
    )
    return _parse_number(text) if accepts_numbers else text


def _parse_number(text: str) -> int | float | str:
    """Return `text` as an int or a float, or stripped if it is neither."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text.strip()


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _get_union_members(info: inspect.Type) -> list[inspect.Type]:
    """Return the alternatives of the type `info`, except None."""
    members = info.types if isinstance(info, inspect.UnionType) else [info]
    return [member for member in members if not isinstance(member, inspect.NoneType)]
