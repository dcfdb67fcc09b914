"""What the commands do without a cluster."""

import json
import socket
import subprocess
import sys

import pytest
import yaml

import tfx_k8s_trainer
from tests.support import cli
from tests.support.run_records import attempt, run
from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._cli import draft, rank_logs

_SHOW_IMPORTS = """
import pkgutil, sys
from tfx_k8s_trainer import _cli
_cli.main(["--help"], standalone_mode=False)
print(*sys.modules)
for module in pkgutil.iter_modules(_cli.__path__, "tfx_k8s_trainer._cli."):
    __import__(module.name)
_cli.main(["render"], standalone_mode=False)
_cli.main(["report", sys.argv[1]], standalone_mode=False)
print(*sys.modules)
"""


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "root [1]" / "Trainer" / "runs" / "taxi-1"
    for number, text in [(1, b"first\n"), (2, b"a\nb \xff\nc")]:
        _storage.write(f"{path}/attempt-{number}/logs/rank-0.log", text)
    (path / "run.json").write_bytes(run(attempt(1), attempt(2)).encode())
    return path


def test_it_starts_with_few_imports_and_never_loads_a_framework(folder):
    lines = subprocess.check_output([sys.executable, "-c", _SHOW_IMPORTS, folder], text=True).splitlines()
    at_start, at_end = ({name.partition(".")[0] for name in line.split()} for line in lines if "builtins" in line)
    assert not at_start & {"pydantic", "kubernetes", "jinja2", "rich", "urllib3", "yaml"}
    assert not at_end & {"tensorflow", "tfx", "apache_beam", "jax", "torch", "numpy"}


def test_version():
    with cli.spawn("--version", stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == f"tfx-k8s-trainer {tfx_k8s_trainer.__version__}\n"


def test_rbac_prints_the_role_in_deploy():
    assert yaml.safe_load(cli.invoke("rbac").stdout) == cli.ROLE == cli.data("rbac")


def test_rbac_binds_whoever_is_named():
    _, binding = cli.data("rbac", "-n", "ml", "--service-account", "kubeflow:runner", "--user", "a: b")["items"]
    assert binding["metadata"]["namespace"] == "ml"
    assert [(each["name"], each.get("namespace")) for each in binding["subjects"]] == [
        ("runner", "kubeflow"),
        ("a: b", None),
    ]


def test_options_go_before_or_after_the_command():
    job = json.loads(cli.invoke("-n", "one", "-o", "json", "render").stdout)["items"][0]
    assert job["metadata"]["namespace"] == "one"
    assert cli.data("-n", "one", "render", "-n", "two")["items"][0]["metadata"]["namespace"] == "two"


def test_settings_win_over_files_and_files_over_the_site_file(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("namespace: ml\nimage: site\nnum_workers: 9")
    (tmp_path / "args.json").write_bytes(b'\xef\xbb\xbf{"image": "file",\r\n "num_workers": "5"}')
    monkeypatch.setenv("TFX_K8S_TRAINER_CONFIG", str(tmp_path / "site.yaml"))
    found = cli.data("render", "-f", tmp_path / "args.json", "--set", "num_workers=2")["items"]
    assert [each["kind"] for each in found] == ["Job", "Service", "Service", "Secret"]
    assert found[0]["metadata"]["namespace"] == "ml"
    assert found[0]["spec"]["template"]["spec"]["containers"][0]["image"] == "file"


def test_settings_keep_text_as_text():
    settings = ["env={A: 1.10}", "env.B={x=1", "privileged=false", "Num-Workers= 3", "volumes./a.b={emptyDir: {}}"]
    assert draft.parse_settings([*settings, "timeout=null"]).given() == {
        "env": {"A": "1.10", "B": "{x=1"},
        "privileged": False,
        "num_workers": 3,
        "volumes": {"/a.b": {"emptyDir": {}}},
        "timeout": None,
    }


def test_render_hides_secrets():
    sidecar = {"name": "side", "image": "i", "args": ["--key=hunter2"], "env": [{"name": "B", "value": "hunter2"}]}
    env = {"A": "hunter2", "C": {"secretKeyRef": {"name": "keys", "key": "c"}}}
    printed = cli.invoke("render", *cli.settings({"env": env, "pod_template": {"spec": {"containers": [sidecar]}}}))
    assert "hunter2" not in printed.output
    assert "name: keys" in printed.stdout
    assert list(yaml.safe_load_all(printed.stdout))[-1]["stringData"] == {"agent.zip": "***", "briefing": "***"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("render --set num_worker=2", "Did you mean 'num_workers'?"),
        ("render --set num_workers", "NAME=VALUE"),
        ("render --set env={A:[", "not valid YAML"),
        ('render --set pod_template={"spec":{"volumes":3}}', "wrong shape"),
        ("render -f absent.yaml", "Cannot read absent.yaml"),
        ("doctor --set backend=local", "--set backend=kubernetes"),
        ("doctor", "No Kubernetes cluster is configured"),
        ("list", "No Kubernetes cluster is configured"),
        ("stop a,b", "not the name of a run"),
        ("rbac --service-account runner", "NAMESPACE:NAME"),
        ("logs ./absent", "no run record"),
        ("logs absent --pipeline-root tests/unit", "There is no run absent under"),
        (f"report {__file__}", "is not a run record"),
    ],
)
def test_a_mistake_gets_one_message(words, said):
    assert said in cli.error(*words.split(" ", 1 if words.startswith("report") else -1))


def test_an_empty_name_stops_nothing():
    assert "not the name of a run" in cli.error("stop", "")


def test_a_bad_option_says_what_is_wanted():
    assert "90s, 10m or 2h" in cli.invoke("stop", "run", "--timeout", "soon", status=2).stderr


def test_context_and_kubeconfig_choose_the_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "replaced by the option")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "contexts": [{"name": "other", "context": {"cluster": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        found = cli.data("--kubeconfig", tmp_path / "config", "doctor", "--context", "other", status=1)
    assert f"Cannot reach the cluster at {server}" in found[0]["message"]
    assert [each["status"] for each in found] == ["failed"] + ["skipped"] * 9


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", b"a\nb \xff\nc"), ("--attempt=1 -f", b"first\n"), ("--tail=2 -f", b"b \xff\nc"), ("--tail=0", b"")],
)
def test_saved_logs(folder, options, expected):
    assert cli.invoke("logs", folder, *options.split()).stdout_bytes == expected


def test_saved_logs_by_name_and_what_they_lack(folder):
    assert cli.invoke("logs", "taxi-1", "--pipeline-root", folder.parents[2], "--attempt=1").stdout == "first\n"
    assert "has printed nothing" in cli.invoke("logs", folder, "--rank=1").stderr
    assert "has had 2" in cli.error("logs", folder, "--attempt=3")


def test_logs_and_report_under_a_uri(folder):
    uri = f"memory:///{folder.parents[3].name}"
    _storage.write(f"{uri}/Trainer/runs/taxi-1/run.json", run(attempt()).encode())
    for part, text in [("", b"one\n"), (".1", b"two\n")]:
        _storage.write(f"{uri}/Trainer/runs/taxi-1/attempt-1/logs/rank-0.log{part}", text)
    assert cli.invoke("logs", "taxi-1", "--pipeline-root", uri).stdout == "one\ntwo\n"
    assert b"one\ntwo" in _storage.read(cli.invoke("report", f"{uri}/Trainer/runs/taxi-1").stdout.strip())


def test_following_ends_when_the_driver_is_gone(folder, monkeypatch):
    (folder / "run.json").write_bytes(run(attempt(), status="running").encode())
    monkeypatch.setattr(rank_logs, "_ABANDONED_SECONDS", 0)
    assert "driver must be gone" in cli.error("logs", folder, "-f")


def test_a_closed_pipe_is_no_error_to_report(folder):
    (folder / "attempt-2" / "logs" / "rank-0.log").write_bytes(b"line\n" * 1_000_000)
    with cli.spawn("logs", folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_report_goes_beside_the_record_and_never_over_it(folder):
    assert cli.invoke("report", folder / "run.json").stdout == f"{folder}/report.html\n"
    assert "taxi-trainer-3f9a01bc" in (folder / "report.html").read_text()
    assert "would replace the record" in cli.error("report", folder, "--to", folder / "run.json")
    assert "--to" in cli.error("report", folder, "--to", folder / "run.json" / "below")
