"""The host's status: from the daemon or, where none answers, read directly."""

import http.client
import os
from collections import Counter
from contextlib import closing
from urllib.parse import SplitResult, urlsplit

from msgspec import DecodeError, json, structs

from sidecar import __version__
from sidecar.core.errors import InputError
from sidecar.core.readings import HeldGpu
from sidecar.core.secrets import mask_text
from sidecar.core.status import GpuStatus, ModelStatus, Share, ShareKind, Status
from sidecar.engines.registry import title_of
from sidecar.host.nvml import MODULE_VARIABLE
from sidecar.occupancy.holders import STATE_OF_PHASE, Occupancy
from sidecar.state.signals import is_enabled
from sidecar.survey.cards import survey
from sidecar.survey.running import measure
from sidecar.survey.workspace import Workspace

ANSWER_SECONDS = 5.0
LARGEST_ANSWER = 64 * 2**20


class NoDaemon(Exception):
    """Nothing answers at the address, or not as the daemon does."""


def fetch_status(url: str, token: str | None, timeout: float = ANSWER_SECONDS) -> Status:
    """Takes no proxy and follows no redirect, so that the token goes nowhere else."""
    parts = _parts(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    if token and not token.isprintable():
        raise InputError("the token holds a control character")
    headers = {"Authorization": f"Bearer {token}".encode()} if token else {}
    try:
        with closing(connect(parts.netloc, timeout=timeout)) as connection:
            connection.request("GET", parts.path.rstrip("/") + "/status", headers=headers)
            answer = connection.getresponse()
            body = answer.read(LARGEST_ANSWER)
    except OSError as error:
        raise NoDaemon(error.strerror or str(error)) from None
    except (http.client.HTTPException, UnicodeError):
        raise NoDaemon("it does not speak HTTP") from None
    if answer.status == 401:
        problem = "did not accept the token" if token else "needs a token"
        raise InputError(f"the daemon at {url} {problem}; set `token` in the settings, or SIDECAR_TOKEN")
    if answer.status != 200:
        raise NoDaemon(f"the answer was HTTP {answer.status}")
    try:
        return json.decode(body, type=Status)
    except (DecodeError, UnicodeError) as error:
        raise NoDaemon(f"the answer is not a status of this release: {error}") from None


def _parts(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InputError("the daemon's URL must look like http://127.0.0.1:9477")


def direct_status(workspace: Workspace) -> Status:
    """The cards, their holders, and the models that run now."""
    with closing(workspace.store):
        occupancy = survey(workspace)
    snapshot, models = occupancy.snapshot, _models(occupancy)
    return Status(
        version=__version__,
        time=snapshot.time,
        sample_age=0.0,
        simulated=bool(os.environ.get(MODULE_VARIABLE)),
        enabled=is_enabled(workspace.state_dir),
        error=snapshot.error,
        gpus=[GpuStatus(**structs.asdict(gpu), shares=_shares(gpu, models)) for gpu in snapshot.gpus],
        models=models,
    )


def _models(occupancy: Occupancy) -> dict[str, ModelStatus]:
    models = {model: ModelStatus(state="ready") for model in occupancy.unfound}
    for tenant in sorted(occupancy.tenants, key=lambda each: each.leader_alive):
        if tenant.phase == "gone":
            continue
        record, running = tenant.record, None
        if tenant.phase == "serving" and tenant.held:
            running, record.seen = measure(record, occupancy.snapshot)
        models[record.model] = ModelStatus(
            state=STATE_OF_PHASE[tenant.phase],
            engine=record.engine,
            engine_title=title_of(record.engine),
            kv_tokens=record.seen.kv_tokens,
            launch=structs.replace(record, url=record.url and mask_text(record.url)),
            running=running,
        )
    return models


def _shares(gpu: HeldGpu, models: dict[str, ModelStatus]) -> list[Share]:
    """Weights and KV cache are one share: telling them apart takes the engine's log."""
    sizes: Counter[tuple[ShareKind, str]] = Counter()
    cards = {
        name: card
        for name, model in models.items()
        for card in (model.running.gpus if model.running else ())
        if card.index == gpu.index
    }
    strays = [holder for card in cards.values() for holder in card.strays]
    for holder in gpu.holders:
        kind: ShareKind = "orphan" if holder.kind == "orphan" else "model" if holder.model else "outsider"
        sizes["stray" if holder in strays else kind, holder.model or holder.name] += holder.bytes or 0
    shares = [Share(kind=kind, name=name, bytes=size) for (kind, name), size in sorted(sizes.items())]
    shares += [Share(kind="idle", name=name, bytes=card.idle) for name, card in cards.items() if card.idle][:1]
    shares.append(Share(kind="free", bytes=gpu.total - sum(share.bytes for share in shares)))
    return [share for share in shares if share.bytes > 0]
