"""tpu_setup.sh against a stand-in gcloud with two workers, and stand-ins for pip, uv, sudo and the chips."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in workers need Linux")

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "tpu_setup.sh"
NOTE = 'echo "${0##*/} $*" >>"$HOME/installers"'
PROGRAMS = {
    "gcloud": f'exec {shlex.join([sys.executable, "-IS", str(ROOT / "tests/stand_in_gcloud.py")])} "$@"',
    "sudo": NOTE,
    "python3": f"""{NOTE}
        while [ "$1" != --target ]; do shift; done
        mkdir -p "$2/bin" && cp "$STAND_IN_CLOUD/bin/uv" "$2/bin" """,
    # Installs the JAX that a constraint names, or else a version that differs on every slice and worker.
    "uv": f"""{NOTE}
        case "$1 $2" in
          "pip freeze") echo "-e file://$HOME/gptbert-tpu/source"; cat "$HOME/installed";;
          "pip install")
            while [ $# != 0 ] && [ "$1" != --constraint ]; do shift; done
            life=${{HOME%/*}}
            {{ [ $# = 0 ] && echo "jax==${{life##*slice}}.${{HOME##*worker}}" || cat "$2"; }} >"$HOME/installed";;
        esac
        [ "$1" = venv ] || exit 0
        for last; do :; done
        mkdir -p "$last/bin" && cp "$STAND_IN_CLOUD/bin/pip" "$STAND_IN_CLOUD/bin/python" "$last/bin" """,
    "pip": "exit 1",
    # Passes only if both workers run it at once.
    "gptbert": """printf '%s\\0' "$@" >arguments
        until [ -e ../../worker0/work/arguments ] && [ -e ../../worker1/work/arguments ]; do sleep 0.02; done
        [ -e broken ] && echo failed && exit 1
        echo passed""",
    "python": '[ "$JAX_PLATFORMS" = tpu ] && [ ! -e "$STAND_IN_CLOUD/no-chips" ] && echo "JAX sees the chips"',
}
AWKWARD = [
    *("two  words ", "", "it's", '"quoted"', "$(touch injected)", "`touch injected`", "$HOME", "~", "a\nb\n", "tab\t"),
    *("!!", "*", "{a,b}", "a\\b\\", "&; #", "%s", "自然 café", "é'\\", os.fsdecode(b"\xff\x01\x7f"), "--", "--dry-run"),
]
WAIT = "touch began; until [ -e go ]; do sleep 0.05; done"
# Waits to be preempted on the first slice, and finishes on the next.
FIRST_LIFE = f"case $HOME in */slice1/*) {WAIT};; esac"
# Waits to be interrupted the first time, and finishes the next.
FIRST_START = f"[ -e began ] || {{ {WAIT}; }}"
WATCHING = {"on": "on-vm status", "after": "work/began"}
DELETE = f"To delete it: {shlex.quote(str(SCRIPT))} delete mine --zone=z"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def last_words(done):
    return done.stderr.splitlines()[-1]


class Cloud:
    def __init__(self, root):
        self.root = root
        for folder in ("bin", "laptop", "tmp"):
            (root / folder).mkdir()
        for name, text in PROGRAMS.items():
            (root / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (root / "bin" / name).chmod(0o755)
        (root / "cloud.json").write_text(json.dumps({"slice": None, "created": 0, "calls": [], "faults": []}))
        self.laptop = root / "laptop"
        self.options = {
            "cwd": self.laptop,
            "text": True,
            "env": {
                "PATH": f"{root}/bin:/usr/bin:/bin",
                "HOME": str(self.laptop),
                "TMPDIR": str(root / "tmp"),
                "STAND_IN_CLOUD": str(root),
                "LC_ALL": "C.UTF-8",
            },
        }

    def call(self, *command, status=0):
        done = subprocess.run(command, capture_output=True, timeout=60, **self.options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def __call__(self, action, *arguments, status=0):
        return self.call(SCRIPT, action, "mine", "--zone", "z", "--poll=0", *arguments, status=status)

    def run(self, job, *flags, status=0):
        return self("run", "--type", "v5e-16", *flags, "--", "sh", "-c", f"echo >>starts; {job}", status=status)

    @property
    def state(self):
        return json.loads((self.root / "cloud.json").read_text())

    def expect(self, *faults):
        (self.root / "cloud.json").write_text(json.dumps({**self.state, "faults": faults}))

    def calls(self, text):
        return [call for call in self.state["calls"] if text in " ".join(call)]

    def files(self, path, life=1):
        return [self.root / f"slice{life}/worker{worker}" / path for worker in (0, 1)]

    def read(self, path, life=1):
        return [file.read_text() for file in self.files(path, life)]

    def wait(self, path):
        until(lambda: all(file.exists() for file in self.files(path)))

    def hanging(self):
        """The processes of the calls that hang, if they still live."""
        path = self.root / "hanging"
        pids = path.read_text().split() if path.exists() else []
        states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True).stdout
        return [state for state in states.split() if state[0] != "Z"]

    def ran_once(self):
        return self.state["created"] == 1 and self.read("work/starts") == ["\n", "\n"] and not self.calls(" delete ")


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    state = cloud.state
    cloud.expect()
    if state["slice"]:  # ends any job that is left
        force = ["--force"] * (state["slice"]["kind"] != "tpu-vm")
        cloud.call("gcloud", "compute", "tpus", state["slice"]["kind"], "delete", "mine", "--quiet", *force)
    assert not [fault for fault in state["faults"] if fault.get("times", 1)], "a fault never struck"


def test_shellcheck():
    shellcheck = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert shellcheck, "the test extra installs shellcheck"
    done = subprocess.run([shellcheck, "--norc", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_nothing_that_is_known_to_need_bash_4():
    commands = r"mapfile|readarray|coproc|wait -n|(declare|local) -[Agn]|\[\[ -v"
    syntax = r"\$\{\w+(,|\^|@[A-Za-z])|\[-\d\]|&>>|\|&|;;?&"
    assert not re.search(f"{commands}|{syntax}", SCRIPT.read_text())


@pytest.mark.parametrize(
    "command",
    [
        "tpu-vm launch a",
        "tpu-vm create a --version=v --node-id=a",
        "tpu-vm create a --version=v --autocheckpoint-enabled",
        "queued-resources create a --node-id=a",
    ],
)
def test_the_stand_in_refuses_what_gcloud_does(cloud, command):
    assert "ERROR" in cloud.call("gcloud", "compute", "tpus", *command.split(), status=1).stderr


def test_installing_twice_makes_one_environment_and_checks_the_chips(cloud):
    first = cloud.call(SCRIPT)
    assert "JAX sees the chips" in first.stdout and last_words(first).endswith("gptbert check --platform tpu")
    (cloud.root / "no-chips").touch()
    assert "JAX sees no TPU" in cloud.call(SCRIPT, "install", status=1).stderr
    done = (cloud.laptop / "installers").read_text()
    assert [done.count(step) for step in ("python3 -m pip", "uv venv", f"--editable {ROOT}[tpu]")] == [1, 1, 2]
    assert not cloud.state["calls"]


@pytest.mark.slow
def test_the_script_alone_needs_a_package(cloud):
    alone = shutil.copy(SCRIPT, cloud.laptop)
    assert "--package" in cloud.call(alone, status=2).stderr
    assert "--package" in cloud.call(alone, "run", "mine", "--type=v4-8", "--", "true", status=2).stderr
    assert not cloud.state["calls"]
    cloud.call(alone, "--package", "git+file:///repo@v1")
    assert "gptbert[tpu] @ git+file:///repo@v1\n" in (cloud.laptop / "installers").read_text()
    cloud.call(alone, "run", "mine", "--type=v4-8", "--poll=0", "--package", "gptbert[tpu] >= 0.1", "--", "true")
    assert all(" gptbert[tpu] >= 0.1\n" in done for done in cloud.read("installers"))


def test_the_workers_get_every_file_that_pyproject_names(cloud):
    def strings(value):
        if isinstance(value, dict | list):
            return [text for part in (value.values() if isinstance(value, dict) else value) for text in strings(part)]
        return [value] if isinstance(value, str) else []

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = strings([settings["project"].get(key) for key in ("readme", "license", "license-files")])
    patterns += strings(settings["tool"]["setuptools"].get("dynamic"))
    for package, data in settings["tool"]["setuptools"]["package-data"].items():
        patterns += [f"{package.replace('.', '/')}/{pattern}" for pattern in data]
    named = {str(file.relative_to(ROOT)) for pattern in patterns for file in ROOT.glob(pattern)}
    assert named >= {"README.md", "LICENSE", "gptbert/py.typed"}
    cloud("create", "--type=v5e-16")
    cloud("setup")
    assert not [name for name in named if not cloud.files(f"gptbert-tpu/source/{name}")[1].exists()]


def test_check_runs_on_all_workers_at_once_and_passes_on_a_failure(cloud):
    cloud("create", "--type=v5e-16")
    assert "is not set up" in cloud("check", status=1).stderr
    assert "tpu_setup.sh check mine --zone=z" in cloud("setup").stderr
    assert cloud("check", "--", "--out", "my folder").stdout == "worker0: passed\nworker1: passed\n"
    assert cloud.read("work/arguments") == ["check\0--platform\0tpu\0--out\0my folder\0"] * 2
    cloud.files("work/broken")[1].touch()
    assert cloud("check", "--", "--json", status=1).stdout == "passed\nfailed\n"
    assert len(cloud.calls("on-vm check")) == 3


def test_step_by_step_with_a_job_that_outlives_the_connection(cloud):
    cloud("create", "--type=v5e-16", "--queued", "--project", "p", "--create-flag=--network=n")
    assert {"--network=n", "--project=p", "--zone=z"} < set(cloud.calls(" create ")[0])
    assert cloud("setup").stdout.count("JAX sees the chips") == 2
    assert cloud.read("installed") == ["jax==1.0\n"] * 2
    assert cloud.read("gptbert-tpu/source/gptbert/errors.py") == [(ROOT / "gptbert/errors.py").read_text()] * 2
    cloud("start", "--", "WHO=me", "sh", "-c", f'echo "$WHO: $(command -v python)"; {WAIT}; exit 7')
    cloud.wait("work/began")
    assert cloud("status").stdout == "mine is READY\nworker0 running\nworker1 running\n"
    python = cloud.files("gptbert-tpu/venv/bin/python")[1]
    assert cloud("logs", "--worker=1", "--lines=1").stdout == f"worker1: me: {python}\n"
    assert "another command is running" in cloud.run("true", status=1).stderr
    assert "stop it first" in cloud("setup", status=1).stderr
    assert "stop it first" in cloud("check", status=1).stderr
    for file in cloud.files("work/go"):
        file.touch()
    cloud.wait("gptbert-tpu/status")
    assert cloud("status").stdout == "mine is READY\nworker0 7\nworker1 7\n"
    cloud("delete")
    assert cloud.state["slice"] is None
    assert "there is no mine" in cloud("delete", status=1).stderr
    assert not list((cloud.root / "tmp").iterdir())


@pytest.mark.parametrize(
    ("flags", "states"), [slow(["--spot"], "PREEMPTED"), (["--spot", "--queued"], "SUSPENDING SUSPENDED")]
)
def test_a_preempted_slice_gets_the_same_files_and_arguments_again(cloud, flags, states):
    folder = cloud.laptop / "my: 'lib' é"
    folder.mkdir()
    (folder / "data").write_text("first")
    job = cloud.laptop / "-my job.sh"
    edit = f"echo edited >{shlex.quote(str(folder / 'data'))}"
    job.write_text(f"#!/bin/sh\nprintf '%s\\0' \"$@\" >arguments; {edit}; {FIRST_LIFE}")
    job.chmod(0o755)
    cloud.expect(
        {"on": "on-vm status", "after": "work/began", "do": states}, {"on": " create ", "skip": 1, "do": "fail"}
    )
    copies = ["--copy", job.name, "--copy", f"{folder}/"]
    cloud("run", "--type=v5e-16", *flags, *copies, "--", f"./{job.name}", *AWKWARD)
    first, refused, second = cloud.calls(" create ")
    assert first == refused == second and "--spot" in first
    for life in (1, 2):
        sent = b"".join(os.fsencode(word) + b"\0" for word in AWKWARD)
        assert [file.read_bytes() for file in cloud.files("work/arguments", life)] == [sent, sent]
        assert cloud.read(f"work/{folder.name}/data", life) == ["first", "first"]
        assert cloud.read("installed", life) == ["jax==1.0\n"] * 2
    assert not list(cloud.root.rglob("injected")) and not cloud.calls("on-vm check")


@pytest.mark.slow
@pytest.mark.parametrize("status", [75, 134])
def test_a_preemption_may_show_only_after_the_command_has_ended(cloud, status):
    cloud.expect({"on": "tpu-vm list", "after": "gptbert-tpu/status", "skip": 2, "do": "PREEMPTED"})
    cloud.run(f"case $HOME in */slice1/*) exit {status};; esac", "--spot")
    assert cloud.read("work/starts", life=2) == ["\n", "\n"]


@pytest.mark.slow
def test_a_repaired_slice_is_kept_and_the_command_started_again(cloud):
    cloud.expect({"on": "on-vm status", "after": "work/began", "do": "REPAIRING REPAIRING READY"})
    cloud.run(FIRST_START, "--queued")
    assert cloud.read("work/starts") == ["\n\n", "\n\n"] and not cloud.calls(" delete ")


@pytest.mark.parametrize(
    ("health", "ready"),
    [
        *[(health, True) for health in ("", "HEALTHY", "HEALTH_UNSPECIFIED")],
        *[(health, False) for health in ("TIMEOUT", "UNHEALTHY_TENSORFLOW", "UNHEALTHY_MAINTENANCE")],
    ],
)
def test_an_unhealthy_slice_is_not_ready(cloud, health, ready):
    cloud.expect({"on": "queued-resources list", "skip": 1, "do": f"READY/{health} READY"})
    assert (f"mine is READY but {health}" not in cloud("create", "--type=v4-8").stderr) == ready
    assert len(cloud.calls("tpu-vm list")) == (2 if ready else 3)


@pytest.mark.parametrize(
    "event", ["reboot", slow("wipe"), slow("READY/UNHEALTHY_MAINTENANCE READY/UNHEALTHY_MAINTENANCE READY/HEALTHY")]
)
def test_after_a_reboot_the_command_starts_again_on_every_worker(cloud, event):
    cloud.expect({**WATCHING, "do": event})
    cloud.run(f"[ -e {cloud.root}/$HOSTNAME ] || {{ touch {cloud.root}/$HOSTNAME; {WAIT}; }}")
    assert cloud.read("work/starts") == ["\n\n", "\n" if event == "wipe" else "\n\n"]
    assert not cloud.calls(" delete ")


@pytest.mark.slow
def test_a_status_that_a_shutdown_left_is_not_taken_for_a_stop(cloud):
    cloud.expect({"on": "on-vm status", "after": "gptbert-tpu/status", "do": "reboot"})
    cloud.run("[ -e began ] || { touch began; exit 75; }")
    assert cloud.read("work/starts") == ["\n\n", "\n\n"]


@pytest.mark.slow
def test_a_command_that_outlives_bad_health_is_not_started_again(cloud):
    cloud.expect({"on": "on-vm status", "skip": 1, "do": "READY/UNHEALTHY_MAINTENANCE READY", "alive": True})
    assert "READY but UNHEALTHY_MAINTENANCE" in cloud.run("true").stderr
    assert cloud.ran_once()


@pytest.mark.slow
@pytest.mark.parametrize("event", ["reboot", "PREEMPTED"])
def test_restarts_without_progress_are_counted(cloud, event):
    cloud.expect({"on": "on-vm status", "after": "work/starts", "do": event, "times": 1000})
    done = cloud.run(WAIT, "--restarts=1", status=1)
    cloud.expect()
    assert "1 restarts without progress" in done.stderr and DELETE in last_words(done)
    assert len(cloud.calls("on-vm start")) == 2


@pytest.mark.slow
def test_progress_clears_the_count_of_restarts(cloud):
    first, second = ({"on": "on-vm status", "after": f"work/{file}", "do": "reboot"} for file in ("began", "long"))
    cloud.expect(first, {**second, "skip": 2})
    job = f"[ -e long ] || {{ if [ -e began ]; then sleep 1.5; touch long; fi; {WAIT}; }}"
    cloud.run(job, "--restarts=1", "--progress-time=1")
    assert cloud.read("work/starts") == ["\n" * 3] * 2


@pytest.mark.parametrize(
    ("faults", "limit", "bill"),
    [
        slow([{**WATCHING, "do": "READY/UNHEALTHY_MAINTENANCE"}], "repair", "is still billed"),
        slow([{**WATCHING, "do": "READY/TIMEOUT", "alive": True}], "repair", "is still billed"),
        slow([{**WATCHING, "do": "REPAIRING"}], "repair", "is REPAIRING: it still exists"),
        slow([{**WATCHING, "do": "lose-worker", "times": 1000}], "repair", "is still billed"),
        slow([{**WATCHING, "on": "compute", "do": "fail", "times": 1000}], "repair", "may still be billed"),
        ([{"on": "queued-resources list", "skip": 1, "do": "WAITING_FOR_RESOURCES"}], "capacity", "is still queued"),
        slow(
            [{**WATCHING, "do": "SUSPENDED"}, {"on": " create ", "skip": 1, "do": "fail", "times": 1000}],
            "capacity",
            "nothing is billed",
        ),
    ],
)
def test_every_wait_ends_and_says_what_is_billed(cloud, faults, limit, bill):
    cloud.expect(*faults)
    queued = ["--queued"] * (limit == "capacity")
    done = cloud.run(WAIT, *queued, f"--{limit}-timeout={1 + (len(faults) > 1)}", status=1)
    cloud.expect()
    assert f"(--{limit}-timeout)" in done.stderr and bill in last_words(done)
    assert (DELETE in last_words(done)) == bool(cloud.state["slice"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"on": "on-vm status", "skip": 1}, {"on": "queued-resources list", "skip": 1}])
def test_a_call_that_hangs_is_ended_and_made_again(cloud, fault):
    cloud.expect({**fault, "do": "hang"})
    assert "(--answer-timeout)" in cloud.run("true", "--answer-timeout=3").stderr
    assert cloud.ran_once() and not cloud.hanging()


def test_a_request_that_is_cut_short_may_yet_be_billed(cloud):
    cloud.expect({"on": " create ", "do": "hang"})
    done = cloud("create", "--type=v4-8", "--step-timeout=1", status=1)
    assert "(--step-timeout)" in done.stderr and f"may still be billed or queued. {DELETE}" in last_words(done)
    until(lambda: not cloud.hanging())


@pytest.mark.parametrize(
    ("number", "call"),
    [(signal.SIGINT, " create "), (signal.SIGTERM, " scp "), slow(signal.SIGHUP, "on-vm status")],
)
def test_a_signal_ends_the_script_at_once_and_it_says_what_may_be_billed(cloud, number, call):
    cloud.expect({"on": call, "do": "hang"})
    arguments = ["env", "--default-signal", SCRIPT, "run", "mine", "--zone=z", "--type=v4-8", "--poll=0", "--", "true"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, **cloud.options) as script:
        try:
            until(cloud.hanging)
            script.send_signal(number)
            errors = script.communicate(timeout=20)[1]
        finally:
            script.kill()
    assert script.returncode == 128 + number and errors.count(f"may still be billed or queued. {DELETE}") == 1
    assert not list((cloud.root / "tmp").iterdir())
    until(lambda: not cloud.hanging())


def test_every_action_ends_with_a_command_that_deletes_the_slice(cloud):
    cloud.expect({"on": " scp ", "do": "fail", "times": 3}, {"on": " delete ", "do": "fail"})
    endings = [
        cloud("create", "--type=v4-8", "--project=p"),
        cloud("setup", status=1),
        cloud("start", "--", "true", status=1),
        cloud("status"),
        cloud("stop"),
        cloud("delete", status=1),
    ]
    assert all(f"mine is still billed. {DELETE}" in last_words(done) for done in endings)
    assert all(line.startswith("tpu_setup: ") for line in endings[0].stderr.splitlines())
    command = shlex.split(last_words(endings[0]).partition("To delete it: ")[2])
    assert command[-1] == "--project=p" and "nothing is billed" in last_words(cloud.call(*command))
    assert cloud.state["slice"] is None


@pytest.mark.slow
def test_the_same_run_keeps_its_versions_and_another_gets_its_own(cloud):
    for life, (job, version) in enumerate([("true", "1.0"), ("true", "1.0"), ("true again", "3.0")], 1):
        done = cloud.run(job)
        assert cloud.read("installed", life) == [f"jax=={version}\n"] * 2
        cloud("delete")
    (record,) = [file for file in cloud.laptop.glob(".local/state/gptbert/*") if str(file) in done.stderr]
    record.unlink()
    cloud.run("true again")
    assert cloud.read("installed", 4) == ["jax==4.0\n"] * 2


@pytest.mark.slow
def test_versions_that_cannot_be_written_down_still_outlast_a_preemption(cloud):
    (cloud.laptop / ".local").touch()
    cloud.expect({**WATCHING, "do": "PREEMPTED"})
    assert "could not write" in cloud.run(FIRST_LIFE).stderr
    assert cloud.read("installed", 2) == ["jax==1.0\n"] * 2


@pytest.mark.slow
def test_a_preemption_during_setup(cloud):
    cloud.expect({"on": "on-vm chips", "do": "PREEMPTED"})
    cloud.run("true", "--spot")
    assert cloud.read("work/starts", life=2) == ["\n", "\n"]


@pytest.mark.parametrize(
    ("job", "status", "message"),
    [
        (f"[ $HOSTNAME = worker0 ] || {{ echo bad$((1 + 1)); exit 1; }}; {WAIT}", 1, "worker1: bad2"),
        slow("[ $HOSTNAME = worker0 ] || exit 2", 2, "failed with status 2"),
        slow("kill -KILL 0", 1, "left no status"),
        slow("exit 75", 75, "stopped by a signal"),
    ],
)
def test_a_command_that_ends_on_a_healthy_slice_is_not_restarted(cloud, job, status, message):
    done = cloud.run(job, "--spot", status=status)
    assert message in done.stdout + done.stderr
    assert f"is still billed. {DELETE}" in last_words(done)
    assert cloud.ran_once()
    assert "running" not in cloud("status").stdout


def test_passing_failures_are_neither_preemption_nor_crash_nor_success(cloud):
    cloud.expect(
        {"on": " scp ", "do": "fail"},
        {"on": "on-vm start", "do": "lose-worker"},
        {"on": "on-vm start", "do": "repeat"},
        {"on": "on-vm status", "after": "work/starts", "do": "lose-worker", "times": 7},
        {"on": "tpu-vm list", "after": "work/starts", "do": "fail"},
    )
    cloud.run("true")
    assert cloud.ran_once()


@pytest.mark.slow
def test_run_joins_its_own_running_command_and_ends_when_that_is_stopped(cloud):
    job = f"trap 'touch saved; exit 75' TERM; {WAIT}"
    cloud("create", "--type=v5e-16")
    cloud("setup")
    command = ["--", "sh", "-c", f"echo >>starts; {job}"]
    cloud("start", *command)
    cloud.wait("work/began")
    arguments = [SCRIPT, "run", "mine", "--type=v5e-16", "--poll=0", *command]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, **cloud.options) as watcher:
        try:
            assert any("already running" in line for line in watcher.stderr)
            cloud("stop")
            assert watcher.wait(30) == 75
        finally:
            watcher.kill()
    assert cloud.ran_once() and all(file.exists() for file in cloud.files("work/saved"))
    assert [file.read_text() for file in cloud.laptop.glob(".local/state/gptbert/*")] == ["jax==1.0\n"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "states"), [([], "DELETING absent"), (["--queued"], "SUSPENDED")])
def test_a_slice_that_someone_deletes_stays_deleted(cloud, flags, states):
    cloud.expect({"on": "on-vm status", "after": "work/began", "do": states, "by": "USER"})
    assert "stays deleted" in cloud.run(WAIT, *flags, status=1).stderr
    assert cloud.ran_once()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"on": " list ", "do": "fail"}, "UNAVAILABLE"),
        ({"on": " create ", "do": "fail"}, "could not create"),
        ({"on": "queued-resources list", "skip": 1, "do": "FAILED"}, "queued-resources describe"),
        slow({"on": "on-vm chips", "do": "fail", "times": 3}, "could not start"),
    ],
)
def test_what_never_worked_is_not_tried_for_ever(cloud, fault, message):
    cloud.expect(fault)
    assert message in cloud.run("true", "--queued", status=1).stderr
    assert not cloud.calls("on-vm start")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--type v5e-8", "--version=v2-alpha-tpuv5-lite --accelerator-type=v5litepod-8"),
        ("--type v5litepod-8 --spot", "--version=v2-alpha-tpuv5-lite --spot --accelerator-type=v5litepod-8"),
        ("--type v4-8", "--version=tpu-ubuntu2204-base --accelerator-type=v4-8"),
        ("--type v5p-8 --queued", "--node-id=mine --runtime-version=v2-alpha-tpuv5 --accelerator-type=v5p-8"),
        ("--type v6e-8", "--version=v2-alpha-tpuv6e --accelerator-type=v6e-8"),
        ("--type v6e-8 --runtime other", "--version=other --accelerator-type=v6e-8"),
    ],
)
def test_types_and_runtimes(cloud, flags, expected):
    assert f" create mine {expected} --zone=z" in cloud("create", "--dry-run", *flags.split()).stdout


def test_a_dry_run_does_nothing_and_prints_commands_that_work(cloud):
    before = set(cloud.root.rglob("*"))
    assert "uv pip install" in cloud.call(SCRIPT, "--dry-run").stdout
    for action, text in {
        "setup": "chips",
        "check": "check",
        "status": "status",
        "logs": "logs",
        "stop": "stop TERM",
    }.items():
        assert f"on-vm {text}" in cloud(action, "--dry-run").stdout
    assert "queued-resources delete mine --force" in cloud("delete", "--queued", "--dry-run").stdout
    job = ["sh", "-c", 'printf %s "$0" >word', "it's $é"]
    printed = cloud("run", "--type=v5e-16", "--dry-run", "--", *job).stdout
    assert not cloud.state["calls"] and set(cloud.root.rglob("*")) == before
    cloud.call("bash", "-ec", printed)
    cloud.wait("gptbert-tpu/status")
    assert cloud.read("work/word") == [job[-1]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("launch mine", "unknown command"),
        ("create --type v4-8", "NAME"),
        ("create mine", "--type"),
        ("create mine --type v9-8", "--runtime"),
        ("create mine --type", "needs a value"),
        ("create mine --type v4-8 --cheap", "unknown argument"),
        ("create mine --type v4-8 --poll soon", "whole numbers"),
        ("create mine --type v4-8 --capacity-timeout 2days", "takes a time"),
        ("create mine --type v4-8 --answer-timeout 0", "above 0"),
        ("run mine --type v4-8 --restarts -1 -- true", "whole numbers"),
        ("run mine --type v4-8", "needs a command"),
        ("start mine --copy nothing -- true", "does not exist"),
        ("start mine --worker 1 -- true", "only for logs"),
        ("check mine --copy .", "only for run and start"),
        ("setup mine -- true", "only for run and start"),
    ],
)
def test_mistakes_are_refused_before_gcloud_is_called(cloud, arguments, message):
    assert message in cloud.call(SCRIPT, *arguments.split(), status=2).stderr
    assert not cloud.state["calls"]


@pytest.mark.parametrize(
    "flags",
    [
        "--create-flag=--autocheckpoint-enabled",
        "--queued --create-flag=--provisioning-model=flex-start --create-flag=--max-run-duration=4h",
        "--queued --alpha --create-flag=--best-effort",
    ],
)
def test_flags_that_only_gcloud_alpha_has_reach_it(cloud, flags):
    cloud("create", "--type=v5e-16", *flags.split())
    assert cloud.state["created"] == 1 and cloud.calls("alpha compute") == cloud.calls(" create ")


def test_the_manuals_commands_are_accepted(cloud):
    (cloud.laptop / "train.py").touch()
    (cloud.laptop / "my_tasks").mkdir()
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tpu_vms.md").read_text(), re.DOTALL))
    commands = re.findall(r"^\./tpu_setup\.sh(.*)", blocks.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        words = shlex.split(command, comments=True)
        assert cloud.call(SCRIPT, *words[:2], "--dry-run", *words[2:]).stdout
