"""Options as pydantic models, which read the API's bodies and the tables of a TOML file."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, Field, create_model

from outbox.endpoints.options import Option


def model_of(
    title: str,
    base: type[BaseModel],
    options: Iterable[Option],
    type_of: Callable[[Option], Any],
    *,
    doc: str | None = None,
    partial: bool = False,
    **more: Any,
) -> Any:
    """`more` are further fields. In a `partial` model, every option may be null or left out."""
    for one in options:
        default = None if partial else ... if one.required else one.default
        annotation = type_of(one) | None if default is None else type_of(one)
        more[one.name] = (annotation, Field(default, description=one.help))
    return create_model(title, __base__=base, __doc__=doc, **more)
