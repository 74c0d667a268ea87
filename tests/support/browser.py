"""A browser without JavaScript that supports cookies, same-origin redirects and forms."""

from html.parser import HTMLParser
from urllib.parse import urljoin

import httpx2

from authz.protocol.urls import get_origin
from tests.support.http import create_http_client

PASSWORD = "correct horse battery staple"


class HtmlForm:
    def __init__(self, action, attributes):
        self.action, self.attributes = action, attributes
        self.hidden_fields = {}
        self.field_names = set()


class HtmlPage(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.url, self.status = response, str(response.url), response.status_code
        self.location = response.headers.get("location")
        self.forms, self.links, self._text_fragments = [], [], []
        self.feed(response.text)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        if tag == "form":
            self.forms.append(
                HtmlForm(urljoin(self.url, attributes.get("action") or ""), attributes)
            )
        elif tag == "a":
            self.links.append(urljoin(self.url, attributes.get("href", "")))
        elif tag in ("input", "button", "select", "textarea") and "name" in attributes:
            self.forms[-1].field_names.add(attributes["name"])
            if attributes.get("type") == "hidden":
                self.forms[-1].hidden_fields[attributes["name"]] = attributes.get("value", "")

    def handle_data(self, data):
        self._text_fragments.append(data)

    @property
    def text(self):
        return " ".join("".join(self._text_fragments).split())

    def find_form(self, *field_names):
        """Return the first form that has all of `field_names`, or None."""
        return next((form for form in self.forms if form.field_names.issuperset(field_names)), None)


class Browser:
    def __init__(self, issuer, **options):
        self.origin = get_origin(issuer)
        self.http = create_http_client(**options)

    def open_page(self, url):
        return self._follow_redirects(self.http.get(url))

    def submit_form(self, page, **fields):
        form = page.find_form(*fields)
        assert form, f"no form with {list(fields)}: {page.status} {page.location} {page.text}"
        return self.post_form(form.action, form.hidden_fields | fields)

    def submit_form_by_action(self, page, path, **fields):
        """Submit the first form whose action ends with `path`."""
        form = next((form for form in page.forms if form.action.endswith(path)), None)
        assert form, f"no form for {path}: {page.status} {page.text}"
        return self.post_form(form.action, form.hidden_fields | fields)

    def post_form(self, url, fields, headers=None):
        if headers is None:
            headers = {"Origin": self.origin, "Sec-Fetch-Site": "same-origin"}
        return self._follow_redirects(self.http.post(url, data=fields, headers=headers))

    def _follow_redirects(self, response):
        for _ in range(10):
            target_url = urljoin(str(response.url), response.headers.get("location", ""))
            if not response.is_redirect or not target_url.startswith(self.origin + "/"):
                return HtmlPage(response)
            response = self.http.get(target_url)
        raise AssertionError("too many redirects")

    def log_in_user(self, url, username="alice", password=PASSWORD):
        """Open `url`, submit the login form if there is one, and return the resulting page."""
        page = self.open_page(url)
        if page.find_form("username", "password"):
            page = self.submit_form(page, username=username, password=password)
        return page

    def complete_authorization(self, url, username="alice", decision="allow"):
        """Complete login and consent, and return the URL of the redirect to the client."""
        page = self.log_in_user(url, username)
        if page.find_form("decision"):
            page = self.submit_form(page, decision=decision)
        assert page.location, f"{page.status} {page.text}"
        return page.location


def create_in_process_browser(auth_server, address="192.0.2.1"):
    """Return a browser that calls the WSGI app directly, with `address` as its IP address.

    No socket is opened, so the issuer can be any URL.
    """
    return Browser(
        auth_server.issuer, transport=httpx2.WSGITransport(auth_server.app, remote_addr=address)
    )
