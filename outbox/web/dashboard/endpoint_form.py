"""Reads and saves an endpoint's form, for the staff and for customers alike.

A form carries a digest of each text that it showed. Only the fields that were edited are saved, so
a change from another tab survives, and only a field that both have changed needs a second look.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from outbox.endpoints.options import ALL_OPTIONS, KEYS, InvalidOption, Option
from outbox.endpoints.text import from_text, to_text
from outbox.endpoints.urls import parse_webhook_url
from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound
from outbox.manage import Admin
from outbox.manage.lifecycle import NameTaken
from outbox.manage.paging import every_item
from outbox.manage.views import EndpointInfo
from outbox.model.endpoint import Kind
from outbox.model.names import DEFAULT_EXCHANGE, check_name
from outbox.security.guard import refusal
from outbox.web.dashboard.notes import SAVED, UNCHANGED, Note
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.typed_secrets import TYPE_AGAIN, without_secrets

_SHOWN = "shown."


class EndpointForm:
    """`texts` and `errors` go by the field's name. The empty name stands for the whole form.

    The field of an option's part is `OPTION.PART`. The routing keys are in `keys`, and those from
    another exchange than the default in `keys.EXCHANGE`.
    """

    def __init__(
        self,
        request: PageRequest,
        admin: Admin,
        options: Iterable[Option],
        endpoint: EndpointInfo | None = None,
    ) -> None:
        if not request.may_manage:
            raise Forbidden("you may look at endpoints, but not change them")
        self.request, self.admin, self.endpoint = request, admin, endpoint
        self.options = {one.name: one for one in options}
        self.errors = request.errors
        self.locked: set[str] = set()  # The page has no fields for these options.
        self.stored = self._texts_of(endpoint) if endpoint else {}
        self.edited: dict[str, str] = {}
        self._shown = {name: _digest(name, text) for name, text in self.stored.items()}
        self._clashes: list[str] = []
        if request.is_post:
            self._find_edits()
        self.texts = self.stored | self.edited

    @property
    def key_fields(self) -> dict[str, str]:
        """The exchange of each field that holds routing keys."""
        names = [name for name in self.texts if name.partition(".")[0] == "keys"] or ["keys"]
        return {name: name.partition(".")[2] or DEFAULT_EXCHANGE for name in names}

    @property
    def note(self) -> Note:
        """What the next page says once the form is saved."""
        return SAVED if self.edited.keys() & self._shown.keys() else UNCHANGED

    @contextmanager
    def field(self, name: str) -> Iterator[str]:
        """Give the field's text. An error that names no field of its own goes beside this one."""
        try:
            yield self.texts.get(name, "")
        except (InvalidInput, NotFound, Conflict, Forbidden) as error:
            own = getattr(error, "field", name)
            is_on_form = own.partition(".")[0] in (*self.options, "name")
            self.errors.setdefault(own if is_on_form else name, self.request.wording(error))

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of those of these options that are fine, and note each mistake."""
        values = {}
        for option in (self.options[name] for name in names):
            with self.field(option.name) as text:
                values[option.name] = self._value(option, text)
        return values

    def read_name(self) -> str:
        with self.field("name") as text:
            name = check_name("the endpoint", text.strip())
            if name in (one.name for one in every_item(self.admin.endpoints.list, search=name)):
                raise NameTaken(name)
        return text.strip()

    def read_keys(self, field: str) -> list[str]:
        with self.field(field) as text:
            keys = self.split_keys(text, self.stored.get(field, "").split("\n"))
            return list(KEYS.check(keys))
        return []

    def split_keys(self, text: str, bound: Sequence[str]) -> list[str]:
        """A key that is bound already stays as it is, even if it has a space or a comma."""
        if not text:
            return []
        lines, known = text.split("\n"), set(bound) - {""}
        kept = [line for line in lines if line in known]
        typed = "\n".join(line for line in lines if line not in known)
        return kept + (split_patterns(typed) if typed.strip() or not kept else [])

    def save(self) -> bool:
        """Store what was edited, unless a field has a mistake or was changed by someone else."""
        assert self.endpoint, "only an edit form is saved"
        edited = {field.partition(".")[0] for field in self.edited}
        values = self.read(name for name in self.options if name in edited)
        # One update saves all or nothing, and it replaces the keys of one exchange.
        for field, source in self.key_fields.items():
            if field in self.edited and "source" in values:
                self.errors[field] = (
                    f"one save changes the keys of one exchange, here {values['source']!r}: "
                    "undo this change, and make it afterwards"
                )
            elif field in self.edited:
                values |= {"source": source, "keys": self.read_keys(field)}
        for field in self._clashes:
            now = ", ".join(self.stored.get(field, "").splitlines()) or "empty"
            self.errors[field] = (
                f"this has changed since the form was opened, and is now “{now:.200}”: "
                "save again to replace that"
            )
        if not self.errors:
            values["revision"] = self.endpoint.revision
            with self.field(""):
                self.admin.endpoints.update(self.endpoint.name, **values)
        return not self.errors

    def page(self, **context: Any) -> Response:
        values, withheld = dict(self.texts), []
        for option in self.options.values():
            for name, field in fields_of(option).items():
                if name in self.edited:
                    values[name] = without_secrets(field, values[name], self.stored.get(name, ""))
                if TYPE_AGAIN in values.get(name, ""):
                    withheld.append(field.label)
        # A digest without its field would be read as a field that was emptied.
        offered = [name for name in self._shown if name.partition(".")[0] not in self.locked]
        response = self.request.page(
            "endpoint_form",
            endpoint=self.endpoint,
            is_pull="url" not in self.options,
            values=values,
            withheld=withheld,
            locked=self.locked,
            shown={_SHOWN + name: self._shown[name] for name in offered},
            **context,
        )
        if self._clashes and self.errors:
            response.status_code = 409
        return response

    def _find_edits(self) -> None:
        form = self.request.form
        for name in dict.fromkeys(name.removeprefix(_SHOWN) for name in form):
            typed = _with_line_feeds("\n".join(form.getlist(name)))
            if name in self.options and self.options[name].type is bool:
                typed = _as_text(name in form)
            stored, digest = _digest(name, self.stored.get(name, "")), _digest(name, typed)
            shown = form.get(_SHOWN + name, stored)
            if digest in (shown, stored):
                continue
            self.edited[name] = typed
            if shown != stored:
                self._clashes.append(name)

    def _value(self, option: Option, text: str) -> Any:
        typed = {}
        for name, field in fields_of(option).items():
            if TYPE_AGAIN in self.texts.get(name, ""):
                raise InvalidOption(f"put the real value in place of {TYPE_AGAIN}", name)
            if self.texts.get(name, "").strip():
                typed[field] = self.texts[name]
        value: Any = option.default
        if option.parts:
            # The first part switches the option on, and so does any other that is not as usual.
            if any(one is option.parts[0] or typed[one] != to_text(one.default) for one in typed):
                value = {one.name: from_text(one, text) for one, text in typed.items()}
        elif option.type is bool:
            value = bool(text)
        elif text.strip() or option.name == "headers":
            value = from_text(option, text)
        elif option.required:
            raise InvalidInput(f"give the {option.label}")
        option.checked(value)
        # `Admin` checks the address too, but only once all the other fields are right.
        networks = self.request.settings.allow_networks
        if option.name == "url" and (reason := refusal(parse_webhook_url(value).host, networks)):
            raise InvalidInput(reason)
        return value

    def _texts_of(self, endpoint: EndpointInfo) -> dict[str, str]:
        texts = {}
        for one in self.options.values():
            is_option = one in ALL_OPTIONS
            value = getattr(endpoint, one.name) if is_option else endpoint.target[one.stored_name]
            if one.name == "headers":
                value = "\n".join(f"{name}: {text}" for name, text in value.items())
            for part in one.parts:
                unset = None if part is one.parts[0] else part.default
                shown = (value or {}).get(part.stored_name, unset)
                texts[f"{one.name}.{part.name}"] = _as_text(shown)
            if not one.parts:
                texts[one.name] = _as_text(value)
        keys = defaultdict(list)
        for binding in every_item(self.admin.bindings.list, endpoint=endpoint.name):
            is_default = binding.source == DEFAULT_EXCHANGE
            if is_default or not self.admin.is_portal:  # A customer cannot change the others.
                keys["keys" if is_default else f"keys.{binding.source}"].append(binding.key)
        return texts | ({field: "\n".join(bound) for field, bound in keys.items()} or {"keys": ""})


def chosen_kind(request: PageRequest) -> Kind:
    """The kind that a form for a new endpoint adds."""
    is_pull = Kind.PULL in (request.query("kind"), request.form.get("kind"))
    return Kind.PULL if is_pull else Kind.WEBHOOK


def split_patterns(text: str) -> list[str]:
    """Split binding patterns at commas and white space, and question those that cannot match."""
    keys = list(dict.fromkeys(re.findall(r"[^\s,]+", text)))
    if not keys:
        raise InvalidInput("give at least one pattern, such as order.* or # for every event")
    for key in keys:
        if any(len(word) > 1 and {"*", "#"} & set(word) for word in key.split(".")):
            meant = ".".join(re.findall(r"[*#]|[^*#.]+", key))
            raise InvalidInput(
                f"in {key!r:.60}, * and # are not wildcards, because they stand only for whole "
                f"words between dots: did you mean {meant!r:.60}?"
            )
    return keys


def fields_of(option: Option) -> dict[str, Option]:
    """Return the form's fields for an option, by name: one for each part, or else its own."""
    return {f"{option.name}.{part.name}": part for part in option.parts} or {option.name: option}


def _as_text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else ""
    return _with_line_feeds(to_text(value))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _digest(field: str, text: str) -> str:
    """Checkboxes send routing keys in the order of the page, so that order must not count."""
    lines = sorted(text.split("\n")) if field == "keys" else [text]
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()[:16]
