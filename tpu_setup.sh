#!/usr/bin/env bash
# Sets up a Cloud TPU VM, or drives a slice of them from another machine. See docs/tpu_vms.md.
# macOS has bash 3.2, where an empty array counts as unset: hence no `set -u`.
# shellcheck disable=SC2317,SC2329 # functions are called through `retry` and `on-vm`
set -eo pipefail

usage() {
  cat <<'END'
On a TPU VM:
  tpu_setup.sh [install]                           install Python and gptbert, and check the chips
From anywhere:
  tpu_setup.sh run NAME --type TYPE -- COMMAND...  create, setup and start; again after each preemption
  tpu_setup.sh create NAME --type TYPE             create a slice and wait for it
  tpu_setup.sh setup NAME                          install on every worker
  tpu_setup.sh start NAME -- COMMAND...            start a command on every worker, and leave it running
  tpu_setup.sh status|logs|stop|delete NAME

  --zone ZONE, --project ID   by default gcloud's own
  --type TYPE                 v5e-8, v4-32, v6e-16, ...
  --spot, --queued            cheaper but preemptible; wait in Google's queue (either or both)
  --runtime VERSION           by default chosen from the type
  --create-flag FLAG          passed on to gcloud's create; may be repeated
  --package REQUIREMENT       a pip requirement or a URL to install, instead of this checkout
  --copy PATH                 a file or folder for ~/work, where the command runs; may be repeated
  --worker N, --lines N, --follow   which logs to show (all workers, 40 lines)
  --force                     stop with SIGKILL, without saving
  --poll SECONDS              between looks at the slice (60)
  --dry-run                   print the commands and run none
END
}

say() { echo "tpu_setup: $*" >&2; }
die() { say "$1"; exit "${2:-1}"; }

# Prints words for bash to read back, in plain ASCII so that no locale on the way can change them.
quote() {
  local LC_ALL=C word plain='^[A-Za-z0-9_./:=@,+-]+$' unprintable='[^ -~]' apostrophe="'" escaped="'\"'\"'"
  for word in "$@"; do
    if [[ $word =~ $unprintable ]]; then
      word="\$'$(printf %s "$word" | od -An -v -tx1 | tr -d ' \n' | sed 's/../\\x&/g')'"
    elif ! [[ $word =~ $plain ]]; then
      word=$apostrophe${word//$apostrophe/$escaped}$apostrophe
    fi
    printf '%s ' "$word"
  done
}

call() { if [[ $dry ]]; then quote "$@" >&3 && echo >&3; else "$@" 3>&-; fi; }

# ---- On a VM. gcloud repeats a command whose connection drops, so each of these is safe to repeat.

vm_busy() { [[ -e $base/lock ]] && ! flock --shared --nonblock "$base/lock" true; }

vm_install() { # CHECKOUT REQUIREMENT
  local uv=$base/uv/bin/uv what=(--editable "$1[tpu]")
  case $2 in
    "") [[ -f $1/pyproject.toml ]] || die "$1 is not a checkout of gptbert: give --package" 2 ;;
    git+* | http://* | https://*) what=("gptbert[tpu] @ $2") ;;
    *) what=("$2") ;;
  esac
  # The images' Python is too old for JAX. uv fetches one without apt, whose lock a fresh VM often holds.
  [[ -x $uv ]] || call python3 -m pip install --quiet --upgrade --target "$base/uv" uv
  [[ -x $base/venv/bin/pip ]] || call "$uv" venv --quiet --seed --allow-existing --python 3.12 "$base/venv"
  call "$uv" pip install --quiet --python "$base/venv/bin/python" --reinstall-package gptbert "${what[@]}"
  # Otherwise systemd deletes a detached command's semaphores when the last connection closes.
  call sudo -n loginctl enable-linger "$(id -un)" || say "could not enable lingering"
  call sudo -n sh -c 'echo always >/sys/kernel/mm/transparent_hugepage/enabled' || say "could not enable huge pages"
}

vm_check() {
  call env JAX_PLATFORMS=tpu timeout 300 "$base/venv/bin/python" -P -c \
    'import gptbert, jax; print("JAX sees", jax.local_device_count(), "of", jax.device_count(), "TPU devices here")' ||
    die "JAX sees no TPU on $HOSTNAME. The chips must be free, and a slice's hosts must all check at once."
}

vm_setup() { # REQUIREMENT
  if vm_busy; then die "a command is running on $HOSTNAME: stop it first"; fi
  rm -rf "$base/source"
  mkdir "$base/source"
  [[ $1 ]] || tar -xf "$base/source.tar" -C "$base/source"
  vm_install "$base/source" "$1"
}

vm_start() { # ID COMMAND...
  [[ $(cat "$base/id" 2>/dev/null) != "$1" ]] || return 0
  [[ -x $base/venv/bin/python ]] || die "$HOSTNAME is not set up"
  exec 9>"$base/lock" # inherited, so it is held for as long as the command lives
  flock --wait 0.5 9 || die "a command is running on $HOSTNAME: stop it first"
  mkdir -p ~/work
  cd ~/work
  tar -xf "$base/files.tar"
  rm -f "$base/pid" "$base/status" "$base/stopped"
  echo "$1" >"$base/id"
  shift
  echo "== $(date -u '+%F %T') $(quote "$@")" >>"$base/log"
  # shellcheck disable=SC2016 # the inner shell expands these
  PATH=$base/venv/bin:$PATH PYTHONUNBUFFERED=1 setsid bash -c \
    'trap : TERM; echo $$ >"$0/pid"; env -- "$@"; echo $? >"$0/status"' "$base" "$@" \
    </dev/null >>"$base/log" 2>&1 3>&- &
  until [[ -s $base/pid ]] || ! kill -0 $!; do sleep 0.02; done # it must have left this session before the session ends
}

vm_status() {
  local job=none id
  if id=$(cat "$base/id" 2>/dev/null); then
    if vm_busy; then job=running; else job=$(cat "$base/stopped" || cat "$base/status" || true); fi 2>/dev/null
  fi
  echo "worker $HOSTNAME ${job:-lost} $id"
}

vm_stop() { if vm_busy; then echo stopped >"$base/stopped" && kill -s "$1" -- "-$(cat "$base/pid")"; fi; }
vm_logs() { tail "$@" "$base/log" | sed -u "s/^/$HOSTNAME: /"; }

# ---- From anywhere. Many of these run as conditions, where `set -e` is off.

tpus() { call gcloud compute tpus "$@" ${zone:+"--zone=$zone"} ${project:+"--project=$project"} --quiet </dev/null; }
pause() { [[ $dry ]] || sleep "$poll"; }
retry() { "$@" || { pause && "$@"; } || { pause && "$@"; }; }

remote() {
  tpus tpu-vm ssh "$name" "--worker=$worker" --ssh-flag=-oServerAliveInterval=30 \
    "--command=bash gptbert-tpu/tpu_setup.sh on-vm $(quote "$@")"
}

# Packed once, so that a recreated slice gets the same code whatever has been edited since.
pack() {
  local path
  stage=${TMPDIR:-/tmp}/gptbert.XXXXXX
  [[ $dry ]] || { stage=$(mktemp -d "$stage") && trap 'rm -rf "$stage"' EXIT; }
  export COPYFILE_DISABLE=1 # or macOS's tar adds a ._ file for each file
  call mkdir -p "$stage/gptbert-tpu" "$stage/files"
  call cp "$0" "$stage/gptbert-tpu/tpu_setup.sh"
  for path in "${copies[@]}"; do call cp -RL -- "${path%/}" "$stage/files/"; done
  call tar -cf "$stage/gptbert-tpu/files.tar" -C "$stage/files" .
  [[ $package || $action == start ]] && return
  [[ -f $here/pyproject.toml ]] || die "$here is not a checkout of gptbert: give --package" 2
  call tar -cf "$stage/gptbert-tpu/source.tar" --exclude __pycache__ -C "$here" \
    pyproject.toml README.md LICENSE gptbert
}

send() { tpus tpu-vm scp "$stage/gptbert-tpu" "$name:" --recurse --worker=all --scp-flag=-oServerAliveInterval=30; }
# Two steps, because the check waits for every host and would time out on a slow install.
setup() { retry remote setup ${package:+"$package"} && retry remote check; }
start() { retry remote start "$digest-$(date +%s)-$$-$RANDOM" "${command[@]}"; }

# A list, unlike describe, tells a slice that is absent from a request that failed.
listed() { tpus "$1" list "--format=value(name.basename(),$2)" | awk -v name="$name" '$1 == name { print $2, $3 }'; }

# Sets `kind` and `state`: a queued request's state until it is granted, and then its machines'.
look() {
  local row machines
  kind=tpu-vm state=unanswered
  row=$(listed queued-resources state.state,state.stateInitiator) || return
  if [[ $row ]]; then kind="queued-resources"; fi
  case $row in
    "SUSPENDED USER") state=RELEASED ;;
    "" | ACTIVE*) machines=$(listed tpu-vm state) && row=${machines:-${row:-absent}} && state=${row%% *} ;;
    *) state=${row%% *} ;;
  esac
}

request() {
  if [[ $queued ]]; then
    tpus queued-resources create "$name" "--node-id=$name" "--runtime-version=$runtime" "${create_flags[@]}"
  else
    tpus tpu-vm create "$name" "--version=$runtime" "${create_flags[@]}"
  fi
}

remove() { if [[ $kind == tpu-vm ]]; then tpus tpu-vm delete "$name"; else tpus "$kind" delete "$name" --force; fi; }

# Goes on from the last look until the slice is ready. `ours` says that it should exist, and `worked` that it has
# been ready once, after which a refusal is taken for a lack of capacity and not for a mistake.
obtain() {
  [[ $dry ]] && request && return
  while :; do
    say "$name is $state"
    case $state in
      READY) ours=1 worked=1 && return ;;
      WAITING_FOR_RESOURCES | PROVISIONING | CREATING) ours=1 ;;
      STOPPED) die "start it with gcloud, or delete it" ;;
      absent | RELEASED | PREEMPTED | TERMINATED | SUSPENDED | FAILED)
        [[ $ours && ($state == absent || $state == RELEASED) ]] && die "someone has deleted it, so it stays deleted"
        [[ $ours && ! $worked && $state == FAILED ]] && die "for the reason: gcloud compute tpus $kind describe $name"
        ours=
        if { [[ $state == absent ]] || remove; } && request; then ours=1; fi
        [[ $ours || $worked ]] || die "could not create $name"
        ;;
    esac
    pause
    look || true
  done
}

launch() {
  local report
  retry send && report=$(retry remote status) || return
  case $report in
    *" running $digest-"*) say "this command is already running" ;;
    *" running "*) die "another command is running on $name: stop it first" ;;
    *) setup && start ;;
  esac
}

# One word for all the workers: running, stopped, lost, none or an exit status.
outcome() {
  remote status 2>/dev/null | awk '$1 == "worker" {
      if ($3 == "running" || $3 == "stopped" || $3 == "0") seen[$3] = 1
      else if ($3 == "75" || $3 == "143") seen["75"] = 1
      else if (crash != "2") crash = $3
    } END {
      if (seen["stopped"]) print (seen["running"] ? "running" : "stopped")
      else print (crash ? crash : seen["running"] ? "running" : seen["75"] ? "75" : seen["0"] ? "0" : "unreachable")
    }'
}

# Returns if the slice goes away, and otherwise ends the script as the command ends.
watch() {
  local job doubts=0 kept="$name is billed until you delete it"
  say "watching $name; Ctrl-C leaves the command running"
  while pause; do
    job=$(outcome) || job=unreachable
    case $job in
      running) continue ;;
      0) die "the command has finished; $kept" 0 ;;
      stopped) die "the command was stopped; $kept" 75 ;;
      2) break ;;
    esac
    look || continue
    [[ $state == READY ]] || return 0
    if [[ $job == unreachable ]]; then say "a worker does not answer" && continue; fi
    # A preemption ends the command some time before the slice's state shows it.
    say "the command has ended ($job); waiting to see whether $name is being preempted"
    ((++doubts < 5)) || break
  done
  [[ $job != 75 ]] || die "the command was stopped by a signal; $kept" 75
  remote logs -n "$lines" || true
  remote stop KILL || true # the other workers would wait for the dead one, holding their chips
  [[ $job == [0-9]* ]] || die "the command is gone and left no status; $kept"
  die "the command failed with status $job; $kept" "$job"
}

run() {
  while :; do
    obtain
    if launch; then
      [[ $dry ]] && remote status && return
      watch
    elif look && [[ $state == READY ]]; then
      die "could not start the command; $name is billed until you delete it"
    fi
  done
}

parse() {
  action=install name='' zone='' project='' type='' runtime='' package='' worker=all lines=40 poll=60
  queued='' follow='' signal=TERM copies=() create_flags=() command=() ours='' worked=''
  if [[ $1 == [a-z]* ]]; then action=$1 && shift; fi
  if [[ $action != install && $1 == [!-]* ]]; then name=$1 && shift; fi
  while (($#)); do
    case $1 in
      --) shift && command=("$@") && break ;;
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --zone | --project | --type | --runtime | --package | --worker | --lines | --poll | --copy | --create-flag)
        [[ $2 ]] || die "$1 needs a value" 2
        case $1 in
          --copy) [[ -e $2 ]] || die "--copy: $2 does not exist" 2; copies+=("$2") ;;
          --create-flag) create_flags+=("$2") ;;
          *) printf -v "${1#--}" %s "$2" ;;
        esac
        shift
        ;;
      --spot) create_flags+=(--spot) ;;
      --queued) queued=1 ;;
      --follow) follow=-F ;;
      --force) signal=KILL ;;
      --dry-run) dry=1 ;;
      -h | --help) usage && exit ;;
      *) die "unknown argument $1; see --help" 2 ;;
    esac
    shift
  done
  [[ $action == install || $name =~ ^[a-z][a-z0-9-]*$ ]] || die "$action needs a NAME of a-z, 0-9 and -; see --help" 2
  [[ $poll$lines =~ ^[0-9]+$ ]] || die "--poll and --lines take whole numbers" 2
  [[ $worker == all || $action == logs ]] || die "--worker is only for logs" 2
  case $action in
    run | start) ((${#command[@]})) || die "$action needs a command after --" 2 ;;
    *) ((${#command[@]} + ${#copies[@]} == 0)) || die "a command and --copy are only for run and start" 2 ;;
  esac
  [[ $action == run || $action == create ]] || return 0
  type=${type/#v5e-/v5litepod-}
  case $type in
    v[234]-*) runtime=${runtime:-tpu-ubuntu2204-base} ;;
    v5litepod-*) runtime=${runtime:-v2-alpha-tpuv5-lite} ;;
    v5p-*) runtime=${runtime:-v2-alpha-tpuv5} ;;
    v6e-*) runtime=${runtime:-v2-alpha-tpuv6e} ;;
    *) [[ $type && $runtime ]] || die "$action needs a --type such as v5e-8; one after v6e also needs --runtime" 2 ;;
  esac
  create_flags+=("--accelerator-type=$type")
}

main() {
  exec 3>&1 # --dry-run prints here, even from a command whose output is captured
  base=$HOME/gptbert-tpu here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd) dry=''
  if [[ $1 == on-vm ]]; then "vm_$2" "${@:3}"; return; fi
  parse "$@"
  digest=$(quote "${command[@]}" | cksum | cut -d ' ' -f 1)
  case $action in
    install)
      [[ $dry || $(uname) == Linux ]] || die "install is for a TPU VM; see --help" 2
      if vm_busy; then die "a command is running here: stop it first"; fi
      vm_install "$here" "$package"
      vm_check
      say "to use it: . $base/venv/bin/activate"
      ;;
    create) look; obtain ;;
    setup) pack; retry send; setup ;;
    start) pack; retry send; start ;;
    run) pack; look; run ;;
    status)
      look
      [[ $dry ]] || echo "$name is $state"
      if [[ $dry || $state == READY ]]; then remote status | cut -d ' ' -f 2,3; fi
      ;;
    logs) remote logs -n "$lines" ${follow:+"$follow"} ;;
    stop) remote stop "$signal" ;;
    delete)
      look
      [[ $dry && $queued ]] && kind="queued-resources"
      if [[ $dry || $state != absent ]]; then remove; else die "there is no $name in this zone and project"; fi
      ;;
    *) die "unknown command $action; see --help" 2 ;;
  esac
}

main "$@"; exit # on one line, because the file may be replaced while it runs
