"""Options as pydantic models, which read the API's bodies and the tables of a TOML file."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, Field, create_model

from outbox.endpoints.options import Option, camel


def model_of(
    title: str,
    base: type[BaseModel],
    options: Iterable[Option],
    type_of: Callable[[Option], Any],
    part_base: type[BaseModel],
    *,
    doc: str | None = None,
    partial: bool = False,
    **more: Any,
) -> Any:
    """`more` are further fields. In a `partial` model, every option may be null or left out."""
    for one in options:
        default = None if partial else ... if one.required else one.default
        if one.parts:
            annotation = model_of(camel(f"_{one.name}"), part_base, one.parts, type_of, part_base)
        else:
            annotation = type_of(one)
        annotation = annotation | None if default is None else annotation
        more[one.name] = (annotation, Field(default, description=one.help))
    return create_model(title, __base__=base, __doc__=doc, **more)
