"""Real processes on loopback, forked from one that has imported JAX and started nothing."""

import multiprocessing
import socket
import traceback

import jax
import stand_in_bucket

import gptbert as gb

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["gptbert.cli.training", "tensorboardX", "pytest"])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def _serve(pipe, devices, connection):
    stand_in_bucket.register()
    stand_in_bucket.keep_orbax_away()
    jax.config.update("jax_num_cpu_devices", devices)
    gb.connect(**connection)
    while order := pipe.recv():
        function, args, options = order
        try:
            pipe.send(function(*args, **options))
        except BaseException as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


class Hosts:
    """They stay joined, and each runs whatever function it is sent."""

    def __init__(self, count, devices, seconds=400):
        self.seconds = seconds
        address, self.pipes, self.processes = free_address(), [], []
        for index in range(count):
            connection = {"coordinator": address, "hosts": count, "host_index": index} if count > 1 else {}
            ours, theirs = FORKS.Pipe()
            self.pipes.append(ours)
            self.processes.append(FORKS.Process(target=_serve, args=(theirs, devices, connection), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def outcomes(self, function, *args, **options):
        """Each host's result or exception."""
        for pipe in self.pipes:
            pipe.send((function, args, options))
        assert all(pipe.poll(self.seconds) for pipe in self.pipes), "a host hangs"
        return [pipe.recv() for pipe in self.pipes]

    def run(self, function, *args, **options):
        outcomes = self.outcomes(function, *args, **options)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise AssertionError(repr(outcome)) from outcome
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
