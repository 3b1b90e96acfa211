"""The value types of config keys, with their checks. pydantic puts a key's name and value before each message."""

import json
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from titan.spec.families import FAMILIES, FLAVORS, WORD_SHAPES


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def as_list(value: Any) -> Any:
    """Reads a list from the command line, where it is written as `a,b` or as in TOML."""
    if isinstance(value, str):
        names = [part.strip().strip("'\"") for part in value.strip().strip("[]").split(",")]
        return [name for name in names if name]
    return value


def _or_minus_one(value: int) -> int:
    if str(value).strip() == "0":
        raise ValueError("should be -1 or at least 1")
    return value


def _model_name(name: str) -> str:
    module, colon, function = name.partition(":")
    is_code = colon and all(word.isidentifier() for word in (*module.split("."), *function.split(".")))
    if name not in FLAVORS and name in FAMILIES:
        names = " or ".join(f'"{one}"' for one in FAMILIES[name].flavors)
        raise ValueError(f"is a model type of transformers; use {names}, and choose the model with model.flavor")
    if not is_code and name not in (known := [*FLAVORS, *WORD_SHAPES]):
        raise ValueError(f'should be one of {known}, or name a function as in "my_package.my_module:build"')
    return name


def _storable(args: dict[str, Any]) -> dict[str, Any]:
    """Checks that the arguments can be written to TOML files, command lines and JSON records."""
    try:
        json.dumps(args, allow_nan=False)
        tomli_w.dumps(args)
    except (TypeError, ValueError):
        raise ValueError("should hold only text, finite numbers, booleans, and lists and tables of those") from None
    return json.loads(json.dumps(args))


MAX_LAYERS = 10_000
MAX_EXPERTS = 1023  # the limit of one grouped matmul on a GPU

Number = BeforeValidator(_not_a_boolean)
Count = Annotated[int, Number, Field(ge=1)]
CountOrZero = Annotated[int, Number, Field(ge=0)]
CountOrAuto = Annotated[int, Number, BeforeValidator(_or_minus_one), Field(ge=-1)]
Positive = Annotated[float, Number, Field(gt=0)]
NotNegative = Annotated[float, Number, Field(ge=0)]
Fraction = Annotated[float, Number, Field(ge=0, le=1)]
Beta = Annotated[float, Number, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
Dtype = Literal["bfloat16", "float32"]
ModelName = Annotated[str, AfterValidator(_model_name)]
FreeTable = Annotated[dict[str, Any], AfterValidator(_storable)]


class Section(BaseModel):
    """One table of a config file. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
