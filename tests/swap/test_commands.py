"""The splitter, macros, and the sidecar's own prefix."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.core.errors import InputError
from sidecar.swap.splitting import join_command, respell, split_command
from sidecar.swap.wrapping import Unwrapped, is_wrapped, unwrap
from tests.support.configs import load

AWKWARD = "ab \t\n\r'\"\\#$`{}:é\xa0"


@given(st.lists(st.text(AWKWARD, max_size=6), max_size=6))
def test_joined_words_split_again(words):
    text = join_command(words)
    assert split_command(text) == words
    assert "${" not in text


@given(st.text("ab \t'\"\\", max_size=20))
def test_agrees_with_posix_on_one_closed_line(text):
    line = f"{text}x"
    try:
        words = shlex.split(line)
    except ValueError:
        assert split_command(line)[-1].endswith("x")  # an unclosed quote runs to the end
    else:
        assert split_command(line) == words


@given(st.text(AWKWARD, max_size=30))
def test_comment_lines_change_nothing(text):
    assert split_command(f" # it's \\\n{text}") == split_command(text)


def test_respelling_keeps_the_quotes_around_a_variable():
    assert respell('a "${env.K}" 1', ["a", "${env.K}", "x ${PORT}", "b c"]) == "a \"${env.K}\" 'x ${PORT}' b\\ c"


NAMES = st.sampled_from("abcd")
TEXTS = st.lists(st.sampled_from(["x", "${", "a", "}", "${a}", "${b}", "${c}", "${d}", "${MODEL_ID}"]), max_size=4).map(
    "".join
)


@given(st.dictionaries(NAMES, TEXTS), st.dictionaries(NAMES, TEXTS), TEXTS)
def test_macros_apply_once_each_from_last_to_first(shared, own, text):
    expected = text
    for name, value in reversed(({"MODEL_ID": "b"} | shared | own).items()):
        expected = expected.replace(f"${{{name}}}", value)
    document = json.dumps({"macros": shared, "models": {"b": {"macros": own, "env": [text], "proxy": "x"}}})
    refers_to_itself = any(f"${{{name}}}" in value for name, value in (*shared.items(), *own.items()))
    has_leftover = any(name.replace("_", "").isalnum() for name in _references(expected))
    if refers_to_itself or has_leftover:
        with pytest.raises(InputError, match=r"macro|uses"):
            load(document)
    else:
        assert load(document).models["b"].env == [expected]


def _references(text):
    return [piece.partition("}")[0] for piece in text.split("${")[1:] if "}" in piece]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("vllm serve sidecar", Unwrapped(["vllm", "serve", "sidecar"])),
        ("sidecar exec -- v --model x", Unwrapped(["v", "--model", "x"], True)),
        ("/bin/sidecar --config c exec --model=m --mode max -- v", Unwrapped(["v"], True, "m", "max", "c")),
        ("python3 -I -m sidecar exec --model=-- -- v", Unwrapped(["v"], True, "--")),
        ("sidecar exec --model my big model -- v", Unwrapped(["v"], True, "my big model")),
        ("uvx --from llama-swap-sidecar sidecar exec -- v", Unwrapped(["v"], True)),
        ("env A=1 sidecar exec -- v", Unwrapped(["env", "A=1", "v"], True)),
        ("vllm-wrapper serve -- sidecar exec -- v", Unwrapped(["vllm-wrapper", "serve", "--", "v"], True)),
        ("/bin/sh /state/sidecar-launch --config c --model m -- v", Unwrapped(["v"], True, "m", None, "c")),
    ],
)
def test_unwrap(command, expected):
    assert unwrap(command.split()) == expected


def test_prefix_inside_a_shell_string_counts_as_wrapped():
    assert is_wrapped(["sh", "-c", "cd x && exec sidecar exec -- vllm"])
    assert not is_wrapped(["sh", "-c", "vllm serve /sidecar/model"])
