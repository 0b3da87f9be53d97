import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import find_executable
from tests.servers import CliProcess

expect.set_options(timeout=20_000)


@pytest.fixture
def demo_process(add_cleanup, tmp_path):
    """A `stream` process that serves the demo cameras from `tmp_path / "rig.toml"`."""
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text('# user comment\nir.source = "demo://"\nrgb.source = "demo://"\n')
    return add_cleanup(CliProcess("stream", "--rig", rig_path, "--out", "web:0"))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_executable("chromium"))


@pytest.fixture
def open_page(browser, add_cleanup):
    """A factory for pages in new browser contexts. An uncaught script error fails the test."""
    script_errors = []

    def create_page(width=1280, height=800, has_touch=False):
        context = browser.new_context(
            viewport={"width": width, "height": height},
            has_touch=has_touch,
            is_mobile=has_touch,
            ignore_https_errors=True,
        )
        page = add_cleanup(context).new_page()
        page.on("pageerror", lambda error: script_errors.append(error))
        return page

    yield create_page
    assert not script_errors


@pytest.fixture
def page(open_page):
    return open_page()
