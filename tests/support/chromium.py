"""The Playwright fixtures `chromium` and `page`, and helpers for browser tests."""

import os
from pathlib import Path

import pytest

from tests.support.browser import PASSWORD
from tests.support.tools import NODE_TESTS_DIRECTORY, require_program

PHONE_VIEWPORT, DESKTOP_VIEWPORT = {"width": 375, "height": 740}, {"width": 1280, "height": 860}

_OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
# This list replaces that of Playwright, so it also covers what Playwright needs.
_DISABLED_FEATURES = [
    # The popups of the address bar cost one second of CPU time for each new context.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
    # These features contact other hosts.
    *("AimEnabled", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying"),
    *("OptimizationHints", "PreconnectToSearch"),
    # These features interfere with automated navigation and input.
    *("AvoidCorsURLLoaderRestartOnRedirect", "AvoidUnnecessaryBeforeUnloadCheckSync"),
    *("DestroyProfileOnBrowserClose", "HttpsFirstBalancedModeAutoEnable", "HttpsUpgrades"),
    "PaintHolding",
]
_ARGUMENTS = [
    *_OFFLINE_ARGUMENTS,
    "--disable-gpu",
    f"--disable-features={','.join(_DISABLED_FEATURES)}",
]

# The script filters in the browser, because transferring the full axe report is slow.
_SERIOUS_VIOLATIONS_SCRIPT = """axe.run({preload: false, resultTypes: ["violations"]})
    .then(report => report.violations
        .filter(violation => ["serious", "critical"].includes(violation.impact))
        .map(violation => [violation.id, violation.nodes.map(node => node.html)]))"""


# The fixture has module scope instead of session scope, because other tests cannot start an event
# loop in a thread in which Playwright is running.
@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    executable_path = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """Yield a Playwright page in a new browser context."""
    context = chromium.new_context(viewport=DESKTOP_VIEWPORT)
    context.set_default_timeout(60_000)
    yield context.new_page()
    context.close()


def submit_login_form(page, username="alice", password=PASSWORD):
    """Fill in and submit the login form on `page`."""
    page.fill("[name=username]", username)
    page.fill("[name=password]", password)
    with page.expect_navigation():
        page.press("[name=password]", "Enter")


def add_virtual_authenticator(page):
    """Add a WebAuthn authenticator with user verification. The issuer host must be localhost."""
    devtools = page.context.new_cdp_session(page)
    devtools.send("WebAuthn.enable")
    options = {
        "protocol": "ctap2",
        "transport": "internal",
        "hasResidentKey": True,
        "hasUserVerification": True,
        "isUserVerified": True,
    }
    devtools.send("WebAuthn.addVirtualAuthenticator", {"options": options})


def assert_accessible(page, name):
    """Assert that `page` has no serious axe-core violations and no horizontal overflow.

    The page is checked in dark mode at phone width, and in light mode at desktop width. If the
    environment variable SCREENSHOTS names a directory, a screenshot of each combination is saved
    there, with `name` as the file name prefix.
    """
    axe_path = NODE_TESTS_DIRECTORY / "node_modules" / "axe-core" / "axe.min.js"
    if not axe_path.exists():
        pytest.skip("run `npm ci` in tests/node")
    page.wait_for_load_state()
    page.evaluate(axe_path.read_text())
    for color_scheme, viewport in ("dark", PHONE_VIEWPORT), ("light", DESKTOP_VIEWPORT):
        _emulate_display(page, color_scheme, viewport)
        violations = page.evaluate(_SERIOUS_VIOLATIONS_SCRIPT)
        assert not violations, f"{name}, {color_scheme}: {violations}"
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], name
    if screenshot_directory := os.environ.get("SCREENSHOTS"):
        for color_scheme in "dark", "light":
            for device, viewport in ("phone", PHONE_VIEWPORT), ("desktop", DESKTOP_VIEWPORT):
                _emulate_display(page, color_scheme, viewport)
                page.screenshot(
                    path=Path(screenshot_directory, f"{name}-{device}-{color_scheme}.png"),
                    full_page=True,
                )


def _emulate_display(page, color_scheme, viewport):
    page.emulate_media(color_scheme=color_scheme)
    page.set_viewport_size(viewport)
