"""Plain HTTP calls to servers that a test started."""

import json
import urllib.error
import urllib.request

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def request(url, body=None, headers=None, seconds=150):
    """The status and text of an answer; status 0 if nothing answers. A body makes it a JSON POST."""
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        with _DIRECT.open(call, timeout=seconds) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def get_json(url, headers=None):
    status, text = request(url, headers=headers)
    assert status == 200, text
    return json.loads(text)


def complete(url, model="m"):
    return request(f"{url}/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 8})
