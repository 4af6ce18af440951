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
        *([flag, "hunter2"] for flag in ("-hft", "--api-k", "--hf-tok")),
        ["--api-key", "-hunter2"],
        *(
            ["-e", f"{name}=hunter2"]
            for name in ("HF_TOKEN_RO", "API_KEY_1", "HFTOKEN", "TOKEN2", "DB_PWD", "AWS_ACCESS_KEY_ID")
        ),
        ["bash", "-c", "vllm serve m --api-key first,hunter2 --port 1"],
        ["bash", "-c", "vllm serve m --api-key first hunter2 --port 1"],
        ["bash", "-c", "curl -H 'Authorization: Basic hunter2' -H 'x: bearer hunter2' -u me:hunter2 u"],
        ['{"accessToken": "hunter2"}'],
        ["https://me:a@b/hunter2@models.example/m"],
        ["https://models.example/m?X-Amz-Signature=hunter2"],
        *(
            ["sh", "-c", f"{command}; vllm serve m"]
            for command in (
                "vllm serve m --api-key=ab,hunter2=",
                "vllm serve m --api-key ab,hunter2=x --port 1",
                "vllm serve m --api-key=first hunter2",
                "vllm serve m --api-key=ab}hunter2",
                "vllm serve m --hf-token=ab'c hunter2'",
                "export HF_TOKEN=ab,hunter2=",
                "docker login -p hunter2 -u me registry.example",
                "podman login -u me -phunter2",
                "docker login -u me -p 'a hunter2'",
                "echo hunter2 | docker login -u me --password-stdin",
                "sshpass -p 'a hunter2' ssh box",
            )
        ),
        ["docker", "login", "-u", "me", "-p", "hunter2"],
        ["sshpass", "-p", "hunter2", "ssh", "box"],
    ],
    ids=" ".join,
)
def test_secrets_are_masked_however_they_are_written(words):
    assert "hunter2" not in " ".join(mask_argv(words))
    assert "hunter2" not in mask_text(" ".join(words))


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
    for text in ("docker run -u 1000:1000 img@sha256:ab", "http://host:80/a@b", "PWD=/srv", "KV cache size: 5 tokens"):
        assert mask_text(text) == text
    ports = "docker login --password-stdin < file && docker run -p 8000:8000 image"
    assert mask_text(ports) == ports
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
