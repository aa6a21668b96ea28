"""The systemd unit and its generator, checked without a running systemd."""

import os
import re
import shutil
import subprocess

import pytest
from conftest import BIN, ROOT, run_checked

import attnd

SYSTEMD_DIRECTORY = ROOT / "deploy" / "systemd"
UNIT = (SYSTEMD_DIRECTORY / "attnd.service").read_text()


def get_settings(name, text=UNIT):
    return re.findall(rf"^{name}=(.*)", text, re.MULTILINE)


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="systemd is not installed")
def test_systemd_accepts_unit(tmp_path):
    unit = tmp_path / "attnd.service"
    unit.write_text(UNIT.replace("/usr/bin/attnd", str(BIN / "attnd")))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A setting that systemd cannot parse causes only a warning, which names the unit.
    assert (result.returncode, "attnd.service" in result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["root", "prerender"], []),
        (["video"], ["video"]),
        (["video", "render"], ["render", "video"]),
    ],
)
def test_generator_adds_only_groups_that_exist(tmp_path, groups, expected):
    (tmp_path / "group").write_text("".join(f"{name}:x:1:\n" for name in groups))
    env = os.environ | {"ATTND_GROUP_FILE": str(tmp_path / "group")}
    run_checked(SYSTEMD_DIRECTORY / "attnd-generator", tmp_path, env=env)
    drop_ins = "".join(path.read_text() for path in tmp_path.glob("attnd.service.d/*.conf"))
    assert sorted(get_settings("SupplementaryGroups", UNIT + drop_ins)) == expected


def test_commented_out_flags_match_unit_credentials_and_runtime_directory(start_server, tmp_path):
    credentials = dict(setting.split(":") for setting in get_settings("LoadCredential"))
    assert {setting.split(":")[0] for setting in get_settings("SetCredential")} == set(credentials)
    run_checked("sh", ROOT / "deploy/compose/secrets.sh", tmp_path)
    credential_directory = tmp_path / "run/credentials/attnd.service"
    credential_directory.mkdir(parents=True)
    for name, path in credentials.items():
        if (source := tmp_path / "server" / os.path.basename(path)).exists():
            shutil.copy(source, credential_directory / name)
    (runtime_directory,) = get_settings("RuntimeDirectory")
    (tmp_path / "run" / runtime_directory).mkdir()

    flagfile_text = (SYSTEMD_DIRECTORY / "attnd.flags").read_text()
    flags = re.findall(r"^# (--.*)", flagfile_text, re.MULTILINE)
    server = start_server(*(flag.replace("=/run", f"={tmp_path}/run") for flag in flags))
    token = (tmp_path / "client/token").read_text()
    assert attnd.connect(server.address, tls=tmp_path / "client/ca.crt", token=token).shares_memory
