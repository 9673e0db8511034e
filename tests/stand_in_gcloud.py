"""A stand-in for `gcloud compute tpus`, whose slices are folders under $STAND_IN_CLOUD.

It takes a subset of the real commands and flags (gcloud 528) and refuses the rest. `ssh` really runs its command, in
each worker's own home, and `scp` really copies. `cloud.json` holds the slice, the calls so far and the faults to come.
A fault is `{"on": text, "do": what, "times": 1, "skip": 0, "after": file}`: it strikes a call that contains `text`,
once `file` is in every worker's home. `what` is `fail`, `hang`, `lose-worker` or `repeat`; `reboot` or `wipe`, which
happen to the last worker; or the states for the slice to go through, each with an optional health, as in
`READY/TIMEOUT`. These reboot every worker, unless the fault has `"alive": true`.
"""

import contextlib
import fcntl
import json
import os
import sys

ROOT = os.environ["STAND_IN_CLOUD"]
WORKERS = 2
SIGHUP, SIGKILL = 1, 9
# A flag that takes a value ends with =, and one that is required begins with !.
EVERYWHERE = "zone= project= quiet format="
FLAGS = {
    "tpu-vm create": "!version= accelerator-type= spot reserved network=",
    "tpu-vm delete": "",
    "tpu-vm list": "",
    "tpu-vm ssh": "worker= command= ssh-flag=",
    "tpu-vm scp": "worker= recurse scp-flag=",
    "queued-resources create": "!runtime-version= !accelerator-type= !node-id= spot reserved network=",
    "queued-resources delete": "force",
    "queued-resources list": "",
}
ONLY_IN_ALPHA = {
    "tpu-vm create": "autocheckpoint-enabled provisioning-model=",
    "queued-resources create": "autocheckpoint-enabled provisioning-model= max-run-duration= best-effort",
}
# A queued request is ACTIVE while its machines are in a state of their own.
MACHINE_STATES = ("CREATING", "READY", "REPAIRING", "PREEMPTED", "TERMINATED", "STOPPED", "DELETING")
REQUEST_STATES = ("WAITING_FOR_RESOURCES", "PROVISIONING", "SUSPENDING", "SUSPENDED", "FAILED")


def parse(arguments):
    alpha = arguments[0] == "alpha"
    arguments = arguments[alpha:]
    verb = " ".join(arguments[2:4])
    if arguments[:2] != ["compute", "tpus"] or verb not in FLAGS:
        sys.exit(f"ERROR: (gcloud) Invalid choice: {arguments[:4]}")
    known = f"{FLAGS[verb]} {EVERYWHERE} {ONLY_IN_ALPHA.get(verb, '') * alpha}".split()
    flags, names = {}, []
    for argument in arguments[4:]:
        flag, equals, value = argument.removeprefix("--").partition("=")
        if not argument.startswith("-"):
            names.append(argument)
        elif flag + equals in known or f"!{flag}{equals}" in known:
            flags[flag] = value
        else:
            sys.exit(f"ERROR: (gcloud) unrecognized arguments: {argument}")
    missing = [flag for flag in known if flag[0] == "!" and flag[1:-1] not in flags]
    if missing or len(names) != {"list": 0, "scp": 2}.get(arguments[3], 1):
        sys.exit(f"ERROR: (gcloud) wrong arguments: {names}, missing {missing}")
    return *arguments[2:4], names, flags


def homes(cloud):
    return [f"{ROOT}/slice{cloud['created']}/worker{worker}" for worker in range(WORKERS)]


def power_off(targets):
    for home in targets:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"{home}/gptbert-tpu/lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # only a job that still lives owns its process id
                with open(f"{home}/gptbert-tpu/pid") as pid:
                    os.killpg(int(pid.read()), SIGKILL)
                fcntl.flock(lock, fcntl.LOCK_SH)
        # The workers share this machine's boot id, so the one that a worker has noted is made stale instead.
        with contextlib.suppress(FileNotFoundError), open(f"{home}/gptbert-tpu/boot", "r+") as boot:
            boot.write("earlier")


def hang():
    """Never answers, and neither does its child, as when gcloud waits for ssh."""
    child = os.posix_spawnp("sleep", ["sleep", "100"], os.environ)
    with open(f"{ROOT}/hanging", "a") as file:
        print(os.getpid(), child, file=file)
    os.waitpid(child, 0)
    return 1


def strike(cloud, call):
    for fault in cloud["faults"]:
        due = all(os.path.exists(f"{home}/{fault['after']}") for home in homes(cloud)) if "after" in fault else True
        if due and fault["on"] in call and fault.get("times", 1):
            if fault.get("skip"):
                fault["skip"] -= 1
                continue
            fault["times"] = fault.get("times", 1) - 1
            if fault["do"] in ("fail", "hang", "lose-worker", "repeat"):
                return fault["do"]
            if fault["do"] in ("reboot", "wipe"):
                power_off([last := homes(cloud)[-1]])
                if fault["do"] == "wipe":
                    os.rename(last, f"{last}-old")
                    os.mkdir(last)
                continue
            if not fault.get("alive"):
                power_off(homes(cloud))
            cloud["slice"].update(states=fault["do"].split(), by=fault.get("by", "SERVICE"))


def show(cloud, kind, flags):
    """Lists the slice, which then moves on to its next state."""
    rows = [{"name": "mine-too", "state": "READY", "health": "TIMEOUT"}] if kind == "tpu-vm" else []
    if found := cloud["slice"]:
        state, _, health = found["states"][0].partition("/")
        if state == "absent":
            cloud["slice"] = None
        elif state in (MACHINE_STATES if kind == "tpu-vm" else REQUEST_STATES):
            rows.append({**found, "state": state, "health": health})
            found["states"] = found["states"][1:] or found["states"]
        elif kind == found["kind"]:
            assert state in MACHINE_STATES, state
            rows.append({**found, "state": "ACTIVE"})
    fields = {"state.state": "state", "state.stateInitiator": "by"}
    if kind == "tpu-vm":
        fields = {"state": "state", "health": "health"}
    fields["name.basename()"] = "name"
    for row in rows:
        print(*(row[fields[field]] for field in flags["format"].removeprefix("value(")[:-1].split(",")), sep="\t")


def ssh(targets, command):
    if not command.isascii():
        sys.exit("ERROR: the stand-in takes only ASCII, which no locale can change")
    sessions = []
    for home in targets:  # not through subprocess, which is slow to import
        output, sink = os.pipe()
        env = {"HOME": home, "HOSTNAME": os.path.basename(home), "PATH": os.environ["PATH"], "STAND_IN_CLOUD": ROOT}
        os.chdir(home)
        redirect = [(os.POSIX_SPAWN_DUP2, sink, 1)]
        pid = os.posix_spawnp("bash", ["bash", "-c", command], env, file_actions=redirect, setpgroup=0)
        os.close(sink)
        sessions.append((pid, output))
    statuses = []
    for pid, output in sessions:
        with open(output, "rb") as pipe:
            sys.stdout.buffer.write(pipe.read())  # like ssh, waits for whatever keeps the output open
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, SIGHUP)
    return next(filter(None, statuses), 0)


def serve(cloud, arguments):
    kind, verb, names, flags = parse(arguments)
    fault = strike(cloud, " ".join(arguments))
    if fault == "fail":
        return "ERROR: (gcloud) UNAVAILABLE"
    if fault == "hang":
        return hang
    found = cloud["slice"]
    if verb == "list":
        return show(cloud, kind, flags)
    if verb == "create":
        if found:
            return "ERROR: (gcloud) ALREADY_EXISTS"
        states = ["READY"] if kind == "tpu-vm" else ["WAITING_FOR_RESOURCES", "READY"]
        cloud["slice"] = {"name": names[0], "kind": kind, "states": states, "by": ""}
        cloud["created"] += 1
        for home in homes(cloud):
            os.makedirs(home)
        return 0
    name, _, destination = names[-1].partition(":")
    if not found or found["name"] != name:
        return "ERROR: (gcloud) NOT_FOUND"
    state, _, health = found["states"][0].partition("/")
    if verb == "delete":
        in_use = kind == "queued-resources" and state in MACHINE_STATES
        if "quiet" not in flags or kind != found["kind"] or (in_use and "force" not in flags):
            return "ERROR: (gcloud) not deleted"
        power_off(homes(cloud))
        cloud["slice"] = None
        return 0
    if state != "READY":
        return f"ERROR: (gcloud) This TPU is in state {state}"
    if health == "UNHEALTHY_MAINTENANCE":
        return "ERROR: (gcloud) This TPU is under maintenance"
    targets = homes(cloud) if flags.get("worker") == "all" else [homes(cloud)[int(flags.get("worker", 0))]]
    if verb == "scp":
        import shutil

        copy = shutil.copytree if "recurse" in flags else shutil.copy
        for home in targets:
            target = os.path.join(home, destination, os.path.basename(names[0]))
            copy(names[0], target, **({"dirs_exist_ok": True} if "recurse" in flags else {}))
        return 0
    if fault == "lose-worker":
        return ssh(targets[:-1], flags["command"]) or 255
    if fault == "repeat":  # as gcloud does when a connection drops
        ssh(targets, flags["command"])
    return ssh(targets, flags["command"])


def main():
    with open(f"{ROOT}/cloud.json", "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        cloud = json.load(file)
        cloud["calls"].append(sys.argv[1:])
        try:
            return serve(cloud, sys.argv[1:])
        finally:
            file.seek(0)
            file.truncate()
            json.dump(cloud, file)


if __name__ == "__main__":
    result = main()
    sys.exit(hang() if result is hang else result)  # a call that hangs must not hold the lock
