"""One rule says what a secret is, and no command lets one out."""

import pytest

from perf_recipes.cli import main
from perf_recipes.credentials import is_secret

RECIPE = "llama3_8b_pretrain_8gpu_h100_bf16"
SECRETS = [
    *(f"{name}=hunter2" for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "db_password", "GH_PAT")),
    "HTTPS_PROXY=http://ann:hunter2@proxy.example:3128",
    "PIP_INDEX_URL=https://hunter2@mirror.example/simple",
]
COMMANDS = [
    "fabric manifest -g gb200 --nodes 2 -E {}",
    f"launch slurm {RECIPE} --partition p --account a -E {{}}",
    f"launch trainjob {RECIPE} -E {{}}",
    f"launch workloadrun {RECIPE} -E {{}}",
    *(
        f"{command} {RECIPE} env_vars.{{}} {flags}"
        for command, flags in [
            ("check", ""),
            ("check", "--json"),
            ("show", ""),
            ("show", "--json"),
            ("plan", "--json"),
            ("launch slurm", "--partition p --account a"),
            ("launch trainjob", ""),
        ]
    ),
]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_prints_or_writes_a_secret(command, secret, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.format("PLAIN=visible").split()) == 0
    main(command.format(secret).split())
    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "hunter2" not in "".join(capsys.readouterr()) + written


@pytest.mark.parametrize(
    "setting",
    ["TOKENIZERS_PARALLELISM=false", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1", "HF_TOKEN_PATH=/run/token", "MAX_TOKENS=4096"],
)
def test_what_only_sounds_like_one_is_none(setting):
    assert not is_secret(*setting.split("="))
