"""No command, however odd, makes the readers raise or a rewrite lose a word."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.core.launches import Changes, Command
from sidecar.core.settings import ModelSettings
from sidecar.launch.container.run import SWITCHES, WITH_VALUE, read_run
from sidecar.launch.shapes import describe, resolve, rewrite
from sidecar.state.store import Store
from tests.support.recording_engine import EVERYTHING, GUARD, cards

IMAGE = "vllm/vllm-openai"
PIECES = """
    env sudo nice uv uvx run tool docker podman compose up container vllm serve python -m sh -c x.sh vllm-wrapper
    --vllm-url llama-server -S -i -u -e -v -p -ie -- - = A=1 PYTHONPATH --gpus all device=0 "device=0,1" " --mount
    type=bind,src= --entrypoint --env-file --device nvidia.com/gpu= 1-9:1-9 ::: /:/ --port 99999999999999 nan
    --gpu-memory-utilization 0.5 -tp -H tcp:// --with -p=
"""
WORDS = st.sampled_from([*PIECES.split(), IMAGE, "", "\udcff", "vllm serve 'm"]) | st.text(max_size=6).map(
    lambda text: text.replace("\0", "").replace("/", "")  # no word names a real program
)
STARTS = st.sampled_from(
    [
        *("", "docker run", "podman run", "docker compose run", "env", "uv run", "vllm serve m", "./x.sh"),
        *(f"docker run --gpus all {rest}" for rest in ("", IMAGE, "base vllm serve", "vllm-own")),
    ]
)
SETTINGS = st.sampled_from(
    [
        ModelSettings(),
        ModelSettings(engine="vllm", value_env="V", gpus=[0]),
        ModelSettings(engine="vllm", value_flag="-v"),
    ]
)
NO_PROGRAMS = {"PATH": "/nonexistent", "DOCKER_HOST": "unix:///nonexistent/socket"}


@pytest.fixture(autouse=True)
def no_client(monkeypatch):
    """`env -i docker` would find a real client, and its default socket."""
    monkeypatch.setattr("sidecar.launch.container.client.ask", lambda *_: None)


@settings(max_examples=1500)
@given(STARTS, st.lists(WORDS, max_size=10), SETTINGS)
def test_any_words_give_an_answer(start, words, model):
    command = Command(argv=start.split() + words, env=NO_PROGRAMS, cwd="/nonexistent")
    launch = resolve(command, model, cards(2), Store(None), may_run=False)
    assert launch.takes_value or launch.obstacle or launch.engine in ("llama.cpp", "other")
    assert rewrite(command, model, launch, Changes(), GUARD).argv == command.argv
    new = rewrite(command, model, launch, EVERYTHING, GUARD)
    if launch.takes_value and not launch.guard_only:
        after = describe(Command(argv=new.argv, env=command.env | new.env, cwd=command.cwd), model)
        assert after.args.utilization == EVERYTHING.utilization
    elif launch.takes_env:
        after = describe(Command(argv=new.argv, env=command.env | new.env, cwd=command.cwd), model)
        assert (after.args, after.env["NCCL_BUFFSIZE"]) == (launch.args, EVERYTHING.env["NCCL_BUFFSIZE"])
    elif launch.takes_guard:
        after = describe(Command(argv=new.argv, env=command.env | new.env, cwd=command.cwd), model)
        assert after.args == describe(command, model).args
    else:
        assert (new.argv, new.env) == (command.argv, {})


def spellings(name, value):
    joined = f"{name}={value}" if name.startswith("--") else f"-it{name[1]}{value}"
    return st.sampled_from([[name, value], [joined]] if value else [[name, value]])


FLAGS = st.sampled_from(sorted(SWITCHES)).map(lambda name: [name]) | st.tuples(
    st.sampled_from(sorted(WITH_VALUE)), WORDS
).flatmap(lambda pair: spellings(*pair))


@settings(max_examples=500)
@given(st.lists(FLAGS, max_size=8), st.lists(WORDS, max_size=4))
def test_the_image_is_found_behind_any_flags(flags, rest):
    words = [word for flag in flags for word in flag]
    spec, _, image_at = read_run([*words, IMAGE, *rest], 0, {}, "/nonexistent")
    assert (spec.image, image_at, spec.command) == (IMAGE, len(words), rest)


def test_an_unknown_flag_is_not_guessed_at():
    def launch(flag):
        return describe(Command(argv=["docker", "run", flag, IMAGE, "m"], env=NO_PROGRAMS, cwd="/"), ModelSettings())

    assert "--new" in launch("--new").obstacle and not launch("--new").takes_value
    assert launch("--new=1").takes_value
