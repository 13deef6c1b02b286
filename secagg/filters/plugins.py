"""Functions that a plan or a config picks by name or by import string, with their options."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

from secagg.errors import ConfigError
from secagg.validation import as_config_error

_Result = TypeVar("_Result")
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)

Options = dict[str, bool | int | float | str]


def load_plugin(
    key: str, name: str, options: Options, built_in: Mapping[str, Callable[..., _Result]]
) -> Callable[[Any], _Result]:
    """Return the named function, with its options checked against its annotations and bound.

    It takes one more argument. `key` is the config key that holds `name`, such as `filter.rule`.
    """
    function = built_in.get(name) or _imported(key, name, built_in)
    _, *rest = inspect.signature(function, eval_str=True).parameters.values()
    parameters = {parameter.name: parameter for parameter in rest}
    prefix = f"{key.partition('.')[0]}.options"
    for option, value in options.items():
        if option not in parameters:
            known = ", ".join(parameters) or "none"
            raise ConfigError(f"{prefix}.{option}: unknown key; the options of {name} are {known}")
        if (annotation := parameters[option].annotation) is not inspect.Parameter.empty:
            with as_config_error(f"{prefix}.{option}: "):
                TypeAdapter(annotation, config=_STRICT).validate_python(value)
    for option, parameter in parameters.items():
        optional = (
            parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        )
        if option not in options and not optional:
            raise ConfigError(f"{prefix}.{option}: {name} needs a value for it")
    return partial(function, **options)


def _imported(key: str, name: str, built_in: Mapping[str, object]) -> Callable[..., Any]:
    if ":" not in name:
        raise ConfigError(
            f"{key}: there is nothing named {name!r}; choose from {', '.join(built_in)}, or give "
            "an import string such as my_module:my_function"
        )
    try:
        function: Callable[..., Any] = resolve_name(name)
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise ConfigError(f"{key}: cannot import {name}: {error!r}") from error
    if not callable(function) or not inspect.signature(function).parameters:
        raise ConfigError(f"{key}: {name} is not a function that takes an argument")
    return function
