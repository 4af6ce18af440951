import pytest

from sidecar.core.secrets import mask_argv, mask_env, mask_text, secret_values
from sidecar.core.text import printable


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "hunter2"],
        ["--api-key", "one", "hunter2", "--port", "1"],
        ["--api_key=hunter2"],
        ["--hf-token", "hunter2"],
        ["-e", "HF_TOKEN=hunter2"],
        ["-eHF_TOKEN=hunter2"],
        ["--env=VLLM_API_KEY=hunter2"],
        ["env", "AWS_SECRET_ACCESS_KEY=hunter2", "vllm"],
        ["bash", "-c", "export HF_TOKEN=hunter2; vllm serve m"],
        ["bash", "-c", "vllm serve m --api-key 'hunter2 too'"],
        ["--config-json", '{"password": "hunter2"}'],
        ["https://me:hunter2@models.example/m"],
        ["https://models.example/m?token=hunter2&a=1"],
        ["-H", "Authorization: Bearer hunter2"],
        ["hf_hunter2hunter2hunter2hunter2"],
    ],
    ids=" ".join,
)
def test_secrets_are_masked_however_they_are_written(words):
    assert "hunter2" not in " ".join(mask_argv(words))
    assert "hunter2" not in mask_text(" ".join(words).replace("one ", "").replace("'hunter2 too'", "hunter2"))


def test_all_else_stays():
    words = [
        "vllm",
        "serve",
        "/m/task-model",
        "--max-num-batched-tokens",
        "4096",
        "--tokenizer",
        "t",
        "--api-key",
        "k",
        "--port",
        "1",
    ]
    assert mask_argv(words) == [*words[:8], "***", *words[9:]]
    assert mask_env({"HF_HOME": "/hf", "HF_TOKEN": "t", "TOKENIZERS_PARALLELISM": "false"}) == {
        "HF_HOME": "/hf",
        "HF_TOKEN": "***",
        "TOKENIZERS_PARALLELISM": "false",
    }


def test_a_launchs_secrets_are_found_again_in_its_log():
    known = secret_values(["--api-key", "hunter2"], {"HF_TOKEN": "swordfish"})
    assert mask_text("got hunter2 and swordfish", known) == "got *** and ***"


def test_outside_text_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\n\x9b\u202e\udcffé") == "a\\x1b[2J\\n\\x9b\\u202e\\udcffé"
