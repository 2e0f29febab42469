import pytest

from rankwatch.redaction import HIDDEN, Redactor


@pytest.mark.parametrize(
    ("env", "line"),
    [
        ({"WANDB_API_KEY": "s3cr3t-value"}, ""),
        ({"PGPASSWORD": "s3cr3t-value"}, ""),
        ({}, "--hub_token s3cr3t-value"),
        ({}, "--apiKey=s3cr3t-value"),
        ({}, "--opts WANDB.API_KEY s3cr3t-value"),
        ({}, '--cfg {"api_key":"s3cr3t-value"}'),
        ({}, "db.password=s3cr3t-value"),
    ],
)
def test_a_secret_is_hidden_wherever_it_turns_up(env, line):
    hidden = Redactor(env, line.split()).data({"text": ["login failed for 's3cr3t-value'"]})

    assert hidden == {"text": [f"login failed for '{HIDDEN}'"]}


def test_secrets_are_found_by_their_form_inside_shell_commands_and_when_short():
    argv = [
        "bash",
        "-c",
        "HF_TOKEN='abcdefgh' python a.py",
        "--password",
        "x1",
        "postgres://me:pw@db/runs",
        "hf_" + "a" * 34,
    ]

    assert Redactor({}, argv).data({"command": argv})["command"] == [
        *(
            "bash",
            "-c",
            f"HF_TOKEN='{HIDDEN}' python a.py",
            "--password",
            HIDDEN,
            f"postgres://{HIDDEN}@db/runs",
            HIDDEN,
        )
    ]


def test_what_only_sounds_secret_is_kept():
    env = {"PWD": "/home/me/project", "TOKENIZERS_PARALLELISM": "false", "SSH_AUTH_SOCK": "/run/agent.sock"}
    argv = ["--tokenizer", "bert-base", "--max_tokens", "100000", "--image-key", "features", "--token_file", "my-token"]
    argv += ["--max_token", "200000", "--token_mixer", "attention", "--initializer_token=painting", "ti_painting/a.pt"]

    assert Redactor(env, argv).data([*argv, *env.values()]) == [*argv, *env.values()]
