"""The objects of Django, MongoEngine and Beanie as payloads. None of these is imported here."""

import sys
from typing import Any


def from_orm(value: Any) -> object | None:
    """Return the plain form of a model, document or reference, or None for any other value.

    A reference becomes the id that it holds, so that publishing never runs a query.
    """
    if _is(value, "django.db.models.base", "Model"):
        deferred = value.get_deferred_fields()
        fields = (field.attname for field in value._meta.concrete_fields)
        return {name: getattr(value, name) for name in fields if name not in deferred}
    if _is(value, "django.db.models.fields.files", "FieldFile"):
        return value.name or ""
    if _is(value, "django.utils.functional", "Promise"):  # a lazy translation
        return str(value)
    if _is(value, "mongoengine.base.document", "BaseDocument"):
        return dict(value.to_mongo())
    if _is(value, "beanie.odm.fields", "Link"):
        return dict(value.to_dict())
    return None


def _is(value: object, module: str, name: str) -> bool:
    """A library that was never imported has made no object."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
