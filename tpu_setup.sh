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
  tpu_setup.sh check NAME [-- FLAG...]             run `gptbert check` on every worker, after setup
  tpu_setup.sh start NAME -- COMMAND...            start a command on every worker, and leave it running
  tpu_setup.sh status|logs|stop|delete NAME

  --zone ZONE, --project ID   by default gcloud's own
  --type TYPE                 v5e-8, v4-32, v6e-16, ...
  --spot, --queued            cheaper but preemptible; wait in Google's queue (either or both)
  --runtime VERSION           by default chosen from the type
  --create-flag FLAG          passed on to gcloud's create; may be repeated
  --alpha                     create with `gcloud alpha`, for a flag that only it has; this is automatic
                              for --autocheckpoint-enabled and --provisioning-model
  --package REQUIREMENT       a pip requirement or a URL to install, instead of this checkout
  --copy PATH                 a file or folder for ~/work, where the command runs; may be repeated
  --worker N, --lines N, --follow   which logs to show (all workers, 40 lines)
  --force                     stop with SIGKILL, without saving
  --poll SECONDS              between looks at the slice (60)
  --dry-run                   print the commands and run none

Limits. A TIME is 90 (seconds), 30m or 12h.
  --capacity-timeout TIME     for Google to grant a slice (48h)
  --repair-timeout TIME       for a slice that is unhealthy, under repair or silent (1h)
  --step-timeout TIME         for one long call of gcloud, such as creating, copying or installing (1h)
  --answer-timeout TIME       for any other call of gcloud (5m)
  --restarts N                restarts in a row without progress (10)
  --progress-time TIME        a command that runs this long has made progress (45m)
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

checksum() { cksum | cut -d ' ' -f 1; }

call() { if [[ $dry ]]; then quote "$@" >&3 && echo >&3; else "$@" 3>&- 4>&-; fi; }

# ---- On a VM. gcloud repeats a command whose connection drops, so each of these is safe to repeat.

vm_busy() { [[ -e $base/lock ]] && ! flock --shared --nonblock "$base/lock" true; }

vm_boot() { cat /proc/sys/kernel/random/boot_id; }

vm_install() { # CHECKOUT REQUIREMENT [UV_FLAG...]
  local uv=$base/uv/bin/uv what=(--editable "$1[tpu]")
  case $2 in
    "") [[ -f $1/pyproject.toml ]] || die "$1 is not a checkout of gptbert: give --package" 2 ;;
    git+* | http://* | https://*) what=("gptbert[tpu] @ $2") ;;
    *) what=("$2") ;;
  esac
  # The images' Python is too old for JAX. uv fetches one without apt, whose lock a fresh VM often holds.
  [[ -x $uv ]] || call python3 -m pip install --quiet --upgrade --target "$base/uv" uv
  [[ -x $base/venv/bin/pip ]] || call "$uv" venv --quiet --seed --allow-existing --python 3.12 "$base/venv"
  call "$uv" pip install --quiet --python "$base/venv/bin/python" --reinstall-package gptbert "${@:3}" "${what[@]}"
  # Otherwise systemd deletes a detached command's semaphores when the last connection closes.
  call sudo -n loginctl enable-linger "$(id -un)" || say "could not enable lingering"
  call sudo -n sh -c 'echo always >/sys/kernel/mm/transparent_hugepage/enabled' || say "could not enable huge pages"
}

vm_chips() {
  call env JAX_PLATFORMS=tpu timeout 300 "$base/venv/bin/python" -P -c \
    'import gptbert, jax; print("JAX sees", jax.local_device_count(), "of", jax.device_count(), "TPU devices here")' ||
    die "JAX sees no TPU on $HOSTNAME. The chips must be free, and a slice's hosts must all check at once."
}

vm_versions() { "$base/uv/bin/uv" pip freeze --python "$base/venv/bin/python"; }

vm_setup() { # REQUIREMENT [NAME==VERSION...]
  local constraints=()
  if vm_busy; then die "a command is running on $HOSTNAME: stop it first"; fi
  rm -rf "$base/source"
  mkdir "$base/source"
  [[ $1 ]] || tar -xf "$base/source.tar" -C "$base/source"
  if (($# > 1)); then
    printf '%s\n' "${@:2}" >"$base/versions.txt"
    constraints=(--constraint "$base/versions.txt")
  fi
  vm_install "$base/source" "$1" "${constraints[@]}"
}

vm_check() { # SECONDS FLAG...
  local label="$HOSTNAME: "
  [[ -x $base/venv/bin/python ]] || die "$HOSTNAME is not set up"
  if vm_busy; then die "a command is running on $HOSTNAME: stop it first"; fi
  [[ " $* " != *" --json "* ]] || label=
  mkdir -p ~/work
  cd ~/work
  # With a limit of its own, or it would hold the chips after the laptop has given up.
  PATH=$base/venv/bin:$PATH PYTHONUNBUFFERED=1 timeout --kill-after 30 "$1" gptbert check --platform tpu "${@:2}" |
    sed -u "s/^/$label/"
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
  vm_boot >"$base/boot"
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
    # A shutdown may leave the command time to write a status, which then says nothing about the command.
    case $job in
      running | stopped | 0) ;;
      *) [[ $(cat "$base/boot" 2>/dev/null || vm_boot) == "$(vm_boot)" ]] || job=rebooted ;;
    esac
  fi
  echo "worker $HOSTNAME ${job:-lost} $id"
}

vm_stop() { # SIGNAL
  vm_busy || return 0
  echo stopped >"$base/stopped"
  kill -s "$1" -- "-$(cat "$base/pid")"
  [[ $1 != KILL ]] || flock --shared --wait 60 "$base/lock" true # until the chips are free
}

vm_logs() { tail "$@" "$base/log" | sed -u "s/^/$HOSTNAME: /"; }

# ---- From anywhere. Many of these run as conditions, where `set -e` is off.
# bash holds a signal back until a foreground command or a $(...) ends. So all that is slow runs in the background,
# under `wait`, and `capture` takes the place of $(...).

family() { local child; echo "$1"; for child in $(pgrep -P "$1"); do family "$child"; done; }
# shellcheck disable=SC2046 # one word for each process
dismiss() { kill $(family "$1") 2>/dev/null || true; }

# macOS has no `timeout`. This waits for a timer, which the command kills when it ends.
within() { # SECONDS COMMAND...
  local timer child code=0
  {
    sleep "$1" >/dev/null 3>&- 4>&- 5>&- &
    timer=$!
    { call "${@:2}" 2>&5 5>&- || code=$?; kill -KILL "$timer" || true; exit "$code"; } &
    child=$!
    if wait "$timer"; then dismiss "$child"; code=124; else wait "$child" || code=$?; fi
  } 5>&2 2>/dev/null
  return "$code"
}

tpus() { # LIMIT ARGUMENT..., where LIMIT is answer, step or none
  local limit=$1_timeout code=0
  local words=(gcloud ${track:+"$track"} compute tpus "${@:2}" ${zone:+"--zone=$zone"} ${project:+"--project=$project"} --quiet)
  if [[ $dry ]]; then call "${words[@]}"; return; fi
  contacted=1 fresh=
  if [[ $1 == none ]]; then
    call "${words[@]}" </dev/null &
    wait $!
    return
  fi
  within "${!limit}" "${words[@]}" </dev/null || code=$?
  ((code != 124)) || say "gave up on gcloud's $2 $3 after ${!limit} seconds (--$1-timeout)" 2>&4
  return "$code"
}

capture() { # COMMAND..., whose output becomes `answer`
  answer=
  if [[ $dry ]]; then "$@"; else "$@" >"$stage/answer" && answer=$(<"$stage/answer"); fi
}

pause() { [[ $dry ]] || { sleep "$poll" & wait $!; }; }
retry() { "$@" || { pause && "$@"; } || { pause && "$@"; }; }

remote() { # ACTION ARGUMENT...
  local limit=answer script=gptbert-tpu/tpu_setup.sh first=
  case $1 in
    setup | chips | check | start) limit=step ;;
    logs) [[ ! $follow || $action != logs ]] || limit=none ;;
    status) first="test -e $script || exec echo worker \$HOSTNAME none; " ;; # a new or replaced disk
  esac
  tpus "$limit" tpu-vm ssh "$name" "--worker=$worker" --ssh-flag=-oServerAliveInterval=30 \
    "--command=${first}bash $script on-vm $(quote "$@")"
}

hint() { quote "$0" "$1" "$name" ${zone:+"--zone=$zone"} ${project:+"--project=$project"}; }

# The last words of every action that has called gcloud.
bill() {
  local verdict
  case $state in
    absent) say "nothing is billed or queued under the name $name in this zone and project" && return ;;
    unanswered) verdict="may still be billed or queued" ;;
    ACCEPTED | WAITING_FOR_RESOURCES) verdict="is still queued, and will be billed once it is granted" ;;
    PROVISIONING | CREATING) verdict="is $state, and will be billed once it is ready" ;;
    READY*) verdict="is still billed" ;;
    *) verdict="is $state: it still exists, and may be billed or hold quota" ;;
  esac
  say "$name $verdict. To delete it: $(hint delete)"
}

leave() { # STATUS [SIGNAL]; after a signal it asks gcloud nothing more, so that it ends at once
  local child
  set +e
  trap - EXIT
  exec 2>&4
  if [[ $contacted && ! $fresh && ! $2 ]]; then
    ((answer_timeout < 30)) || answer_timeout=30
    look 2>/dev/null
  fi
  trap '' INT TERM HUP
  for child in $(jobs -p); do dismiss "$child"; done
  rm -rf "$stage"
  # A request that was cut short may yet be granted.
  if [[ $2 || ($unsure && $state == absent) ]]; then state=unanswered; fi
  [[ ! $contacted ]] || bill
  exit "$1"
}

begin() {
  stage=${TMPDIR:-/tmp}/gptbert.XXXXXX
  [[ ! $dry ]] || return 0
  stage=$(mktemp -d "$stage")
  trap 'leave $?' EXIT
  trap 'leave 129 HUP' HUP
  trap 'leave 130 INT' INT
  trap 'leave 143 TERM' TERM
}

# Packed once, so that a recreated slice gets the same code whatever has been edited since.
pack() {
  local path
  export COPYFILE_DISABLE=1 # or macOS's tar adds a ._ file for each file
  call mkdir -p "$stage/gptbert-tpu" "$stage/files"
  call cp "$0" "$stage/gptbert-tpu/tpu_setup.sh"
  for path in "${copies[@]}"; do call cp -RL -- "${path%/}" "$stage/files/"; done
  call tar -cf "$stage/gptbert-tpu/files.tar" -C "$stage/files" .
  [[ $package || $action == start || $action == check ]] && return
  [[ -f $here/pyproject.toml ]] || die "$here is not a checkout of gptbert: give --package" 2
  call tar -cf "$stage/gptbert-tpu/source.tar" --exclude __pycache__ -C "$here" \
    pyproject.toml README.md LICENSE gptbert
}

send() {
  tpus step tpu-vm scp "$stage/gptbert-tpu" "$name:" --recurse --worker=all --scp-flag=-oServerAliveInterval=30
}

# Leaves out what comes from a folder or a URL, and whatever else ssh has printed.
pinned() { grep -E '^[A-Za-z0-9._-]+==[A-Za-z0-9.+!_-]+$'; }

# Takes worker 0's versions for all. `run` also keeps them in the file `record`, for its later slices.
freeze() {
  local worker=0
  retry capture remote versions || return
  [[ ! $dry ]] || return 0
  versions=$(pinned <<<"$answer") || { say "worker 0 lists no packages" && return 1; }
  [[ $record ]] || return 0
  if mkdir -p "${record%/*}" && echo "$versions" >"$record.$$" && mv "$record.$$" "$record"; then
    say "this run's package versions are kept in $record"
  else
    say "could not write $record, so the package versions are kept only until this script ends"
  fi
}

# The command and the package, not the zone, tell one run from another: a run may move to where there is capacity.
recall() {
  record=${XDG_STATE_HOME:-$HOME/.local/state}/gptbert/$name-$(quote "$package" "${command[@]}" | checksum).txt
  if [[ -f $record ]] && versions=$(pinned <"$record"); then
    say "using the package versions in $record; delete that file to get the newest"
  fi
}

setup() {
  # Each worker resolves for itself at first, and a release can come between two of them.
  [[ $versions ]] || { retry remote setup "$package" && freeze; } || return
  # Looking for the chips is a step of its own, because it waits for every host and would time out on a slow install.
  # shellcheck disable=SC2086 # one word for each version
  retry remote setup "$package" $versions && retry remote chips
}

start() { retry remote start "$digest-$(date +%s)-$$-$RANDOM" "${command[@]}"; }

# A list, unlike describe, tells a slice that is absent from a request that failed.
listed() { # KIND FIELDS, whose two values become `answer`
  capture tpus answer "$1" list "--format=value(name.basename(),$2)" &&
    answer=$(awk -v name="$name" '$1 == name { print $2, $3 }' <<<"$answer")
}

# Sets `kind` and `state`: a queued request's state until it is granted, and then its machines'.
look() {
  local row
  kind=tpu-vm state=unanswered
  listed queued-resources state.state,state.stateInitiator || return
  row=$answer
  if [[ $row ]]; then kind="queued-resources"; fi
  if [[ ! $row || $row == ACTIVE* ]]; then
    listed tpu-vm state,health || return
    row=${answer:-${row:-absent}}
  fi
  case $row in
    "SUSPENDED USER") state=RELEASED ;;
    "READY " | "READY HEALTHY" | "READY HEALTH_UNSPECIFIED") state=READY ;; # a sound slice may report no health
    "READY "*) state="READY but ${row#* }" ;;
    *) state=${row%% *} ;;
  esac
  fresh=1
}

request() {
  local code=0 track=$create_track words=(tpu-vm create "$name" "--version=$runtime")
  [[ ! $queued ]] || words=(queued-resources create "$name" "--node-id=$name" "--runtime-version=$runtime")
  tpus step "${words[@]}" "${create_flags[@]}" || code=$?
  if ((code == 124)); then unsure=1; else unsure=; fi
  return "$code"
}

remove() {
  if [[ $kind == tpu-vm ]]; then tpus step tpu-vm delete "$name"; else tpus step "$kind" delete "$name" --force; fi
}

patience() { # SINCE LIMIT COMPLAINT, where LIMIT is capacity or repair
  local limit=$2_timeout
  ((SECONDS - $1 <= ${!limit})) || die "gave up after ${!limit} seconds (--$2-timeout): $3"
}

# Goes on from the last look until the slice is ready. `ours` says that it should exist, and `worked` that it has
# been ready once, after which a refusal is taken for a lack of capacity and not for a mistake.
obtain() {
  local began=$SECONDS troubled=
  [[ $dry ]] && request && return
  while :; do
    say "$name is $state"
    case $state in
      READY) ours=1 worked=1 && return ;;
      ACCEPTED | WAITING_FOR_RESOURCES | PROVISIONING | CREATING)
        ours=1 troubled=
        patience "$began" capacity "$name has not been granted"
        ;;
      STOPPED) die "start it with gcloud, or delete it" ;;
      absent | RELEASED | PREEMPTED | TERMINATED | SUSPENDED | FAILED)
        [[ $ours && ($state == absent || $state == RELEASED) ]] && die "someone has deleted it, so it stays deleted"
        [[ $ours && ! $worked && $state == FAILED ]] && die "for the reason: gcloud compute tpus $kind describe $name"
        ours='' troubled=''
        patience "$began" capacity "$name has not been replaced"
        if { [[ $state == absent ]] || remove; } && request; then ours=1; fi
        [[ $ours || $worked ]] || die "could not create $name"
        ;;
      *) patience "${troubled:=$SECONDS}" repair "$name is $state" ;;
    esac
    pause
    look || true
  done
}

# Sets `report`, a line from each worker, and `job`, one word for all: running, stopped, restart, lost or an exit status.
survey() {
  capture remote status || return
  report=$answer
  job=$(awk '$1 == "worker" {
      if ($3 == "running" || $3 == "stopped" || $3 == "0") seen[$3] = 1
      else if ($3 == "rebooted" || $3 == "none") seen["restart"] = 1
      else if ($3 == "75" || $3 == "143") seen["75"] = 1
      else if (crash != "2") crash = $3
    } END {
      if (seen["stopped"]) print (seen["running"] ? "running" : "stopped")
      else if (seen["restart"]) print "restart"
      else print (crash ? crash : seen["running"] ? "running" : seen["75"] ? "75" : seen["0"] ? "0" : "")
    }' <<<"$report")
  [[ $job || $dry ]]
}

# Surveys until every worker answers. Fails if the slice is no longer ready.
reach() {
  local began=$SECONDS
  until survey 2>/dev/null; do
    if look && [[ $state != READY ]]; then return 1; fi
    say "a worker does not answer"
    patience "$began" repair "a worker of $name does not answer"
    pause
  done
}

# `started` says that the slice has had this command, so that its end is this run's end.
launch() {
  if [[ $started ]]; then reach || return; fi
  retry send && retry survey || return
  if [[ $report == *" running "* && $report != *" running $digest-"* ]]; then
    die "another command is running on $name: stop it first"
  elif [[ $job == running ]]; then
    say "this command is already running"
    [[ $versions ]] || freeze || return
  elif ! [[ $started && $report == *" $digest-"* && ($job == 0 || $job == stopped) ]]; then
    started=
    # The hosts of a slice must start together, so those that outlived another are ended first.
    if [[ $report == *" running "* ]]; then retry remote stop KILL || return; fi
    setup && start || return
  fi
  started=1
}

# Returns if the slice goes away or a worker reboots, and otherwise ends the script as the command ends.
watch() {
  local doubts=0 began=$SECONDS silent
  say "watching $name; Ctrl-C leaves the command running"
  while pause; do
    reach || return 0
    case $job in
      running) ((SECONDS - began < progress_time)) || setbacks=0 ;;
      0) die "the command has finished" 0 ;;
      stopped) die "the command was stopped" 75 ;;
      2) break ;;
    esac
    silent=$SECONDS
    until look; do
      [[ $job != running ]] || continue 2
      patience "$silent" repair "gcloud does not answer"
      pause
    done
    [[ $state == READY ]] || return 0
    [[ $job != running ]] || continue
    if [[ $job == restart ]]; then say "a worker has rebooted or lost its disk" && return; fi
    # A preemption ends the command some time before the slice's state shows it.
    say "the command has ended ($job); waiting to see whether $name is being preempted"
    ((++doubts < 5)) || break
  done
  [[ $job != 75 ]] || die "the command was stopped by a signal" 75
  remote logs -n "$lines" || true
  remote stop KILL || true # the other workers would wait for the dead one, holding their chips
  [[ $job == [0-9]* ]] || die "the command is gone and left no status"
  die "the command failed with status $job" "$job"
}

run() {
  local setbacks=0
  while :; do
    obtain
    if launch; then
      [[ $dry ]] && remote status && return
      watch
    elif look && [[ $state == READY ]]; then
      die "could not start the command"
    fi
    ((setbacks++ < restarts)) || die "gave up after $restarts restarts without progress (--restarts, --progress-time)"
  done
}

duration() { # FLAG TIME
  local variable=${1#--} form='^([1-9][0-9]{0,8})([smh]?)$' unit=1
  [[ $2 =~ $form ]] || die "$1 takes a time above 0, such as 90 (seconds), 30m or 12h" 2
  case ${BASH_REMATCH[2]} in m) unit=60 ;; h) unit=3600 ;; esac
  printf -v "${variable//-/_}" %s $((BASH_REMATCH[1] * unit))
}

parse() {
  action=install name='' zone='' project='' type='' runtime='' package='' worker=all lines=40 poll=60
  queued='' follow='' signal=TERM copies=() create_flags=() command=() ours='' worked='' started=''
  # shellcheck disable=SC2034 # the limits are read by name
  capacity_timeout=172800 repair_timeout=3600 step_timeout=3600 answer_timeout=300 progress_time=2700 restarts=10
  contacted='' fresh='' unsure='' state=unanswered versions='' record='' track='' create_track=''
  if [[ $1 == [a-z]* ]]; then action=$1 && shift; fi
  if [[ $action != install && $1 == [!-]* ]]; then name=$1 && shift; fi
  while (($#)); do
    case $1 in
      --) shift && command=("$@") && break ;;
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --zone | --project | --type | --runtime | --package | --worker | --lines | --poll | --restarts | --copy | --create-flag)
        [[ $2 ]] || die "$1 needs a value" 2
        case $1 in
          --copy) [[ -e $2 ]] || die "--copy: $2 does not exist" 2; copies+=("$2") ;;
          --create-flag) create_flags+=("$2") ;;
          *) printf -v "${1#--}" %s "$2" ;;
        esac
        shift
        ;;
      --capacity-timeout | --repair-timeout | --step-timeout | --answer-timeout | --progress-time)
        duration "$1" "$2"
        shift
        ;;
      --spot) create_flags+=(--spot) ;;
      --queued) queued=1 ;;
      --alpha) create_track=alpha ;;
      --follow) follow=-F ;;
      --force) signal=KILL ;;
      --dry-run) dry=1 ;;
      -h | --help) usage && exit ;;
      *) die "unknown argument $1; see --help" 2 ;;
    esac
    shift
  done
  [[ $action == install || $name =~ ^[a-z][a-z0-9-]*$ ]] || die "$action needs a NAME of a-z, 0-9 and -; see --help" 2
  [[ $poll$lines$restarts =~ ^[0-9]+$ ]] || die "--poll, --lines and --restarts take whole numbers" 2
  restarts=$((10#$restarts))
  [[ $worker == all || $action == logs ]] || die "--worker is only for logs" 2
  case $action in
    run | start) ((${#command[@]})) || die "$action needs a command after --" 2 ;;
    check) ((${#copies[@]} == 0)) || die "--copy is only for run and start" 2 ;;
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
  case " ${create_flags[*]}" in *" --autocheckpoint-enabled"* | *" --provisioning-model"*) create_track=alpha ;; esac
  create_flags+=("--accelerator-type=$type")
}

main() {
  local code=0
  exec 3>&1 # --dry-run prints here, even from a command whose output is captured
  base=$HOME/gptbert-tpu here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd) dry=''
  if [[ $1 == on-vm ]]; then "vm_$2" "${@:3}"; return; fi
  exec 4>&2 # the last words go here, even from a command whose errors are hidden
  parse "$@"
  [[ $action == install ]] || begin
  digest=$(quote "${command[@]}" | checksum)
  # shellcheck disable=SC2128 # `lines` is an array in Bats, and not here
  case $action in
    install)
      [[ $dry || $(uname) == Linux ]] || die "install is for a TPU VM; see --help" 2
      if vm_busy; then die "a command is running here: stop it first"; fi
      vm_install "$here" "$package"
      vm_chips
      say "to use it: . $base/venv/bin/activate"
      say "then check this machine, which takes a few minutes: gptbert check --platform tpu"
      ;;
    create) look; obtain ;;
    setup)
      pack; retry send; setup
      say "now check the slice, which takes a few minutes: $(hint check)"
      ;;
    check) pack; retry send; remote check "$step_timeout" "${command[@]}" ;;
    start) pack; retry send; start ;;
    run) pack; recall; look; run ;;
    status)
      look
      [[ $dry ]] || echo "$name is $state"
      if [[ $dry || $state == READY* ]]; then
        capture remote status || code=$?
        [[ $dry ]] || cut -d ' ' -f 2,3 "$stage/answer"
        exit "$code"
      fi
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
