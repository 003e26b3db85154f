"""Uses the dashboard as a browser without scripts does: by its links and its forms."""

from functools import cached_property

import requests
from bs4 import BeautifulSoup


class Visitor:
    def __init__(self, url):
        self.url = url
        self.http = requests.Session()
        self.http.trust_env = False

    def open(self, path, status=200, /, **query):
        return self._page(self.http.get(self.url + path, params=query, timeout=60), status)

    def post(self, path, fields, status=200, **options):
        return self._page(self.http.post(self.url + path, fields, timeout=60, **options), status)

    def find(self, text):
        return self.open("/ui/search", q=text)

    def sign_in(self, token):
        self.open("/ui/sign-in").press("Sign in", token=token)
        return self

    def _page(self, response, status):
        assert response.status_code == status, f"{response.url}\n{response.text}"
        return Page(self, response)


class Page:
    def __init__(self, visitor, response):
        self.visitor = visitor
        self.response = response
        self.path = response.url.removeprefix(visitor.url)

    @cached_property
    def html(self):
        return BeautifulSoup(self.response.text, "html.parser")

    @property
    def text(self):
        return _words(self.html.main)

    @property
    def buttons(self):
        """Those that post, in the page's order."""
        return [_words(button) for button in self._submits("main ")]

    def texts(self, selector):
        return [_words(element) for element in self.html.select(selector)]

    def follow(self, label):
        links = [link for link in self.html.select("a") if _words(link) == label]
        assert links, f"there is no link {label!r} in: {self.text}"
        return self.visitor.open(links[0]["href"])

    def form(self, label):
        """The action of the first button with this label, and the fields that it would send."""
        buttons = [button for button in self._submits() if _words(button) == label]
        assert buttons, f"there is no button {label!r} among {self.buttons}"
        form = buttons[0].find_parent("form")
        return form["action"], fields_of(form)

    def press(self, label, expect=200, **values):
        action, fields = self.form(label)
        return self.visitor.post(action, fields | values, expect)

    def _submits(self, within=""):
        return self.html.select(f"{within}form[method=post] button:not([type=button])")


def fields_of(form):
    """The values that a browser would send for a form that nobody has touched."""
    fields = {}
    for field in form.select("[name]"):
        if field.name == "select":
            option = field.select_one("[selected]") or field.option
            fields[field["name"]] = option.get("value", option.text)
        elif field.get("type") != "checkbox" or field.has_attr("checked"):
            fields[field["name"]] = field.get("value", field.text.removeprefix("\n"))
    return fields


def _words(element):
    return " ".join(element.get_text().split())
