"""The page's own names for alerts."""

import re
from pathlib import Path
from typing import get_args

from sidecar.core.status import AlertKind
from sidecar.daemon.routes import PAGE_FOLDER


def table(script, name):
    body = re.search(rf"const {name} = \{{(.*?)\}};", Path(PAGE_FOLDER, script).read_text("utf-8"), re.DOTALL)[1]
    return dict(re.findall(r'"?([\w.]+)"?: "([^"]*)"', body))


def test_every_alert_has_a_title():
    assert set(table("format.js", "ALERT_TITLES")) == set(get_args(AlertKind))
