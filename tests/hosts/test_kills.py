"""The command under kills at random moments, on a full disk, and while it waits for other hosts."""

import atexit
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
import tiny
from processes import FORKS, free_address
from test_resuming import without_speeds

import gptbert as gb
from gptbert.cli.main import main
from gptbert.store.checkpoints import saved_steps

TINY = "--tokenizer bytes --layers 1 --width 16 --heads 2 --context 16 --batch-size 4 --dropout 0.1 --log-every 1"


def command(corpus, out, steps, *more):
    return [
        "pretrain",
        "--arch",
        "gpt-tiny",
        *TINY.split(),
        *map(str, ["--data", corpus, "--out", out, "--steps", steps, *more]),
    ]


def as_a_program(argv):
    """multiprocessing skips the exit handlers, in which the hosts wait for each other."""
    try:
        main(argv)
    finally:
        atexit._run_exitfuncs()


def start(argv, count, program=as_a_program):
    address = free_address()
    flags = [["--coordinator", address, "--hosts", str(count), "--host-index", str(index)] for index in range(count)]
    processes = [FORKS.Process(target=program, args=(argv + own * (count > 1),)) for own in flags]
    for process in processes:
        process.start()
    return processes


def statuses(processes, seconds=200):
    for process in processes:
        process.join(seconds)
    found = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return found


def wait_for_a_new_step(out, processes):
    log, since = out / "metrics.jsonl", time.time()
    while not (log.exists() and log.stat().st_mtime > since):
        assert all(process.is_alive() for process in processes)
        time.sleep(0.005)
    size = log.stat().st_size
    while log.stat().st_size <= size:
        assert all(process.is_alive() for process in processes)
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("count", "kills"), [(2, 2), *(pytest.param(count, 25, marks=pytest.mark.slow) for count in (1, 2))]
)
def test_kills_lose_no_checkpoint_and_end_with_the_unbroken_weights(count, kills, corpus, tmp_path):
    draws, steps, out, inside_saves = random.Random(100 * count + kills), 20 + 12 * kills, tmp_path / "killed", 0
    assert statuses(start(command(corpus, tmp_path / "whole", steps), count)) == [0] * count
    argv = command(corpus, out, steps, "--checkpoint-every", 2, "--keep-last", 1)
    for turn in range(kills):
        processes, number = start(argv, count), [signal.SIGKILL, signal.SIGTERM][turn % 2]
        if turn % 6 == 4:  # while it starts, restores or compiles
            time.sleep(draws.uniform(0.5, 4))
        else:
            wait_for_a_new_step(out, processes)
            time.sleep(draws.uniform(0, 0.5 if turn % 3 else 0.05))
            while turn % 3 == 0 and not any(out.glob("checkpoints/*tmp*")):
                assert all(process.is_alive() for process in processes)
                time.sleep(0.001)
        committed = max(saved_steps(out / "checkpoints"), default=0)
        inside_saves += any(out.glob("checkpoints/*tmp*"))
        os.kill(draws.choice(processes).pid, number)
        if number == signal.SIGTERM:
            assert statuses(processes) == [75] * count
            assert saved_steps(out / "checkpoints")[-1] == tiny.log(out)[-1]["step"]
        else:  # a preemption takes the other host soon after
            assert -signal.SIGKILL in statuses(processes, draws.uniform(0.1, 1))
        assert max(saved_steps(out / "checkpoints"), default=0) >= committed
    assert statuses(start(argv, count)) == [0] * count
    tiny.assert_trees_equal(gb.load(out).params, gb.load(tmp_path / "whole").params)
    assert [entry["loss"] for entry in without_speeds(out)] == tiny.losses(tmp_path / "whole")
    print(f"{inside_saves} of {kills} kills came within a save")
    assert kills < 25 or inside_saves >= 5


@pytest.mark.slow
def test_a_host_outlives_its_dead_partner_by_a_bounded_time(corpus, tmp_path):
    first, second = processes = start(command(corpus, tmp_path, 10**6), 2)
    wait_for_a_new_step(tmp_path, processes)
    second.kill()
    assert statuses([first], 180)[0] not in (None, 0, 75)


def with_no_room(argv, most, pipe):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    os.dup2(pipe.fileno(), 2)
    main(argv)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(corpus, tmp_path):
    """The kernel refuses to let a file grow past the limit, as it would on a full disk."""
    out, more = tmp_path / "run", ["--checkpoint-every", 2, "--keep-last", 1]
    assert statuses(start(command(corpus, out, 4, *more), 1)) == [0]
    before = gb.load(out).params
    ours, theirs = FORKS.Pipe(duplex=False)
    (process := FORKS.Process(target=with_no_room, args=(command(corpus, out, 12, *more), 20_000, theirs))).start()
    theirs.close()
    with open(ours.fileno(), closefd=False) as messages:
        text = messages.read()
    assert "The checkpoint of step 4 is whole" in text.splitlines()[-1] and "Traceback" not in text
    assert statuses([process]) == [1]
    tiny.assert_trees_equal(gb.load(out, step=4).params, before)
    assert statuses(start(command(corpus, out, 12, *more), 1)) == [0]
    assert sorted(os.listdir(out / "checkpoints")) == ["12", "4"]  # the run had once finished at step 4


def typed(argv, **environment):
    options = {"env": os.environ | environment, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", "gptbert", *argv], **options)


def test_the_wait_for_an_absent_host_is_bounded_and_explained(corpus, tmp_path):
    flags = ["--hosts", 2, "--join-seconds", 1, "--coordinator"]
    waiting = [typed(command(corpus, tmp_path, 2, *flags, free_address(), "--host-index", index)) for index in (0, 1)]
    for process in waiting:
        message = process.communicate(timeout=50)[1]
        assert process.returncode == 2 and "did not all reach 127.0.0.1" in message and "Traceback" not in message


@pytest.mark.slow
def test_slurm_tasks_find_each_other(corpus, tmp_path):
    port = free_address().partition(":")[2]
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    job |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = [typed(command(corpus, tmp_path, 2, "--json"), **job, SLURM_PROCID=index) for index in "01"]
    first, second = (json.loads(task.communicate(timeout=200)[0]) for task in tasks)
    assert first == second and first["mesh"]["data"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "environment"),
    [(["--platform", "gpu"], {}), (["--platform", "tpu"], {}), ([], {"JAX_PLATFORMS": "cuda"})],
)
def test_an_absent_accelerator_is_an_error(flags, environment, corpus, tmp_path):
    process = typed(command(corpus, tmp_path / "run", 2, *flags), CUDA_VISIBLE_DEVICES="", **environment)
    message = process.communicate(timeout=100)[1]
    assert process.returncode == 2 and "Check that the machine has it" in message and not (tmp_path / "run").exists()


def starts_no_back_end(corpus):
    from jax._src import xla_bridge

    gb.prepare(tiny.settings("bert", corpus))
    gb.inspect(tiny.settings("bert", corpus))
    sys.exit(xla_bridge.backends_are_initialized())


def test_preparing_and_inspecting_take_no_device(corpus):
    (process := FORKS.Process(target=starts_no_back_end, args=(corpus,))).start()
    assert statuses([process]) == [0]
