"""The page shows what the guard did, and not what it was asked to do."""

import pytest

from tests.support.scripts import add_script

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_rescue_is_shown_only_where_the_guard_arrived(deploy, page):
    site = deploy(1)
    site.host.hold(0, 4096)
    add_script(site, "--gpu-memory-utilization 0.9", name="lost", before="export PYTHONPATH=/opt/mine")
    add_script(site, "--gpu-memory-utilization 0.9")
    site.start()
    assert site.ask("lost") is None and site.ask("m")
    detail = page.locator(".launch-detail")
    for model, shown, absent in (("m", "lowered the value to 0.775", "No line"), ("lost", "No line of the", "rescued")):
        page.goto(f"{site.daemon.url}/#model={model}")
        expect(detail).to_contain_text(shown)
        expect(detail).not_to_contain_text(absent)
