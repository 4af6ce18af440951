import asyncio
from collections import Counter

import aiohttp
import pytest

from sidecar.core.status import Alert
from sidecar.daemon import webhook
from tests.support.mock_servers import MockServer


def deliver(url, count=1):
    """The results, once `count` alerts have each met their fate."""

    async def run():
        results = Counter()
        async with aiohttp.ClientSession() as session:
            hook = webhook.Webhook(session, results)
            hook.url = url
            for number in range(count):
                hook.announce(Alert(key=str(number), kind="orphan", message="m", cure="c"))
            sending = asyncio.create_task(hook.run())
            while results.total() < count and not sending.done():
                await asyncio.sleep(0.01)
            sending.cancel()
        return results

    return asyncio.run(run())


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_PAUSES", (0, 0, 0))


@pytest.mark.parametrize(
    ("statuses", "posts", "result"),
    [((500, 429, 204), 3, "delivered"), ((503,), 4, "failed"), ((404,), 1, "failed"), ((307,), 1, "failed")],
)
def test_retries_are_bounded_and_the_url_is_never_logged(quick_retries, caplog, statuses, posts, result):
    with MockServer(*statuses, headers={"Location": "/elsewhere"}) as server:
        assert deliver(f"{server.url}/private-path") == {result: 1}
    assert server.paths == ["/private-path"] * posts
    assert ("did not take" in caplog.text) == (result == "failed")
    assert "private-path" not in caplog.text


def test_a_hung_or_malformed_webhook_is_given_up(quick_retries, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "ANSWER_SECONDS", 0.1)
    with MockServer(None) as server:
        assert deliver(f"{server.url}/private-path") == {"failed": 1}
    assert deliver("http://127.0.0.1:port/private-path") == {"failed": 1}
    assert "private-path" not in caplog.text


def test_a_full_queue_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(webhook, "MOST_WAITING", 2)
    with MockServer() as server:
        assert deliver(server.url, 5) == {"dropped": 3, "delivered": 2}
    assert [body["alert"]["key"] for body in server.bodies] == ["3", "4"]


def test_an_alert_goes_to_the_log_the_metrics_and_the_webhook(site):
    server = site.enter(MockServer(200, None))
    site.write_settings(webhook=f"{server.url}/private-path")
    daemon = site.serve()
    site.save(site.config_file, "models: [")
    daemon.until(lambda: server.bodies, "the post")
    site.write_config()
    daemon.until(lambda: len(server.bodies) > 1, "the second post")
    events = [(body["event"], body["alert"]["kind"]) for body in server.bodies[:2]]
    assert events == [("opened", "config_invalid"), ("closed", "config_invalid")]
    assert server.bodies[0]["alert"]["message"] in server.bodies[0]["text"]

    samples = daemon.metric("sidecar_samples_total")  # the second post hangs
    daemon.until(lambda: daemon.metric("sidecar_samples_total") > samples + 2, "more samples")
    assert daemon.metric('sidecar_alerts_opened_total{kind="config_invalid"}') == 1
    assert "Alert (config_invalid)" in daemon.output()
    assert "private-path" not in daemon.output()
