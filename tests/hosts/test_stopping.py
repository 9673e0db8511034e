"""A process that leaves while XLA is still compiling crashes as it exits, and so loses its exit status."""

import signal
import subprocess
import sys

import pytest
from test_kills import command

SIGNALLED_WHILE_COMPILING = """
import os, sys, threading, time, jax
from gptbert.cli.main import main
from gptbert.devices import stopping
from gptbert.train import resolving

def long_program(x):
    for step in range(240):
        x = jax.numpy.sin(x @ x.T * step).cumsum(0)
    return x

def send():
    for number in sys.argv[1].split():
        time.sleep(0.1)
        os.kill(os.getpid(), int(number))
        while not stopping.asked():  # two signals that wait together count as one
            time.sleep(0.01)

def make_step_config(*args, usual=resolving.make_step_config):
    program = usual(*args)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1000)
    lowered = jax.jit(long_program).lower(jax.numpy.ones((8, 8)))
    threading.Thread(target=send, daemon=True).start()
    lowered.compile()
    return program

resolving.make_step_config = make_step_config
main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "status", "message"),
    [([signal.SIGTERM], 75, "Stopped before training began"), ([signal.SIGINT] * 2, 130, "gptbert: Interrupted")],
)
def test_signals_during_a_compilation_before_training(signals, status, message, corpus, tmp_path):
    argv = [" ".join(str(each.value) for each in signals), *command(corpus, tmp_path, 4)]
    ended = subprocess.run([sys.executable, "-c", SIGNALLED_WHILE_COMPILING, *argv], capture_output=True, text=True)
    assert ended.returncode == status and message in ended.stderr, ended.stderr
    assert not (tmp_path / "run.json").exists()
