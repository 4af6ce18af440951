"""llama-swap's HTTP API. Only routes that can neither start nor stop a model are called."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from sidecar.core.secrets import mask_text
from sidecar.swap.source import Certificate

_ANSWER_SECONDS = 10.0
_LARGEST_MESSAGE = 16 * 1024 * 1024


class SwapError(Exception):
    """llama-swap did not answer, or not as expected. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(mask_text(message))
        self.status = status


class UntrustedError(SwapError):
    """Its certificate was not accepted."""


class _Event(msgspec.Struct):
    type: str = ""
    data: msgspec.Raw = msgspec.Raw(b"")


class _ModelState(msgspec.Struct):
    id: str
    state: str = ""


class SwapClient:
    """Streams end when llama-swap reloads or stops; the caller connects again."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, key: str | None = None, certificate: Certificate | None = None
    ) -> None:
        self._certificate = certificate
        self._session, self._url = session, url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def states(self) -> AsyncIterator[dict[str, str]]:
        """Every model's state, at once and after each change."""
        async with self._get("/api/events") as response:
            pending = bytearray()
            async for chunk in response.content.iter_any():
                pending += chunk
                if len(pending) > _LARGEST_MESSAGE:
                    raise SwapError(f"llama-swap at {self._url} sent a message that is too large")
                if b"\n" not in chunk:
                    continue
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if (states := _states_in(line)) is not None:
                        yield states

    async def log(self, model: str) -> AsyncIterator[bytes]:
        """A model's raw output. It opens with the history, which spans earlier launches."""
        async with self._get(f"/logs/stream/{quote(model, safe='', errors='surrogateescape')}") as response:
            async for chunk in response.content.iter_any():
                yield chunk

    def _tls(self) -> ssl.SSLContext | bool:
        if not self._certificate:
            return True
        context = ssl.create_default_context()
        try:
            context.load_verify_locations(self._certificate.path)
        except OSError as error:
            raise UntrustedError(f"cannot read a certificate from {self._certificate.path}: {error.strerror}") from None
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # the file need not hold the authority above it
        context.check_hostname = not self._certificate.any_name
        return context

    @asynccontextmanager
    async def _get(self, path: str) -> AsyncIterator[aiohttp.ClientResponse]:
        # A redirect is not followed: an ID such as ../../upstream/m would lead to a route that starts a model.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_ANSWER_SECONDS)
        try:
            url = URL(self._url + path, encoded=True)
            async with self._session.get(
                url, headers=self._headers, timeout=timeout, allow_redirects=False, ssl=self._tls()
            ) as response:
                if response.status != 200:
                    hint = "; set swap_api_key to one of its apiKeys" if response.status == 401 else ""
                    raise SwapError(f"llama-swap at {self._url} answered {response.status}{hint}", response.status)
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it cannot be verified")
            raise UntrustedError(f"the certificate of llama-swap at {self._url} is not trusted: {cause}") from None
        except msgspec.DecodeError:
            raise SwapError(f"{self._url} does not answer as llama-swap does") from None
        except asyncio.TimeoutError:
            raise SwapError(f"llama-swap at {self._url} did not answer in time") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            raise SwapError(f"cannot reach llama-swap at {self._url}: {cause}") from None


def _states_in(line: bytearray) -> dict[str, str] | None:
    if not line.startswith(b"data:") or b"modelStatus" not in line:
        return None
    event = msgspec.json.decode(line[len(b"data:") :], type=_Event)
    if event.type != "modelStatus":
        return None
    models = msgspec.json.decode(msgspec.json.decode(event.data, type=str), type=list[_ModelState] | None)
    return {model.id: model.state for model in models or []}
