"""The mark of a field that may be stored as a name, with its value elsewhere. See `input_lists.py`."""

from typing import Any


class Shared:
    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        inline = handler(source)
        return core_schema.union_schema(
            [inline, core_schema.with_info_after_validator_function(_find, core_schema.str_schema())],
            mode="left_to_right",
            serialization=core_schema.wrap_serializer_function_ser_schema(
                _name, schema=inline, info_arg=True
            ),
        )


def _find(name: str, info: Any) -> Any:
    if info.context is None:
        raise ValueError(f"{name} can be read only through the ledger or the store that has it.")
    return info.context(name)


def _name(value: Any, inline: Any, info: Any) -> Any:
    return (info.context and info.context(value)) or inline(value)
