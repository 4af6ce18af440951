#!/bin/sh
# Written by `sidecar render`. Usage: sidecar-launch [OPTION VALUE]... -- COMMAND...
# Becomes `sidecar exec`, or else COMMAND itself when the sidecar is off, missing or broken.
# Its variables have long names because assigning to one that the environment holds would change the engine's.
@SETTINGS@

# A shell drops variables with odd names and sets a few of its own, so `env` puts those back as they came.
{ sidecar_launch_given=$(LC_ALL=C "$sidecar_launch_sed" -zE '
    /^(_|PWD|OLDPWD|SHLVL|IFS|OPTIND|PPID|PS[124])=/b quote
    /^[A-Za-z_][A-Za-z0-9_]*=/d
    /^[^=-][^=]*=/!d
    :quote
    s/'\''/&\\&&/g; s/.*/ '\''&'\''/' "/proc/$$/environ") &&
    sidecar_launch_given="-u _ -u PWD -u OLDPWD -u SHLVL $sidecar_launch_given"; } 2>/dev/null

become() {
    case $1 in *=*) exec "$@" ;; esac # `env` would take this program for a variable
    eval "exec \"\$sidecar_launch_env\" $sidecar_launch_given \"\$@\""
}

python_starts() {
    [ -x "$sidecar_launch_python" ] && [ -s "$sidecar_launch_python" ] && [ -O "$sidecar_launch_owned" ] || return 1
    # Only a Python that has changed since this file was written costs a trial start.
    [ "$0" -nt "$sidecar_launch_python" ] && python_is_whole || "$sidecar_launch_python" -I -c '' 2>/dev/null
}

if [ "$1" != --as-written ] && [ ! -e "$sidecar_launch_off" ]; then
    python_starts && become "$sidecar_launch_python" -I -c "$sidecar_launch_start" "$0" "$@"
    echo "sidecar: cannot run $sidecar_launch_python; starting the command as written" >&2
fi

while [ $# -gt 0 ] && [ "$1" != -- ]; do
    case $1 in --as-written | --*=*) shift ;; *) shift 2 ;; esac
done
shift
case $1 in */*) become "$@" ;; esac

# llama-swap finds a bare name on its own PATH, which the model's `env` may have replaced here.
{ sidecar_launch_path=$("$sidecar_launch_sed" -zn 's/^PATH=//p' "/proc/$PPID/environ"); } 2>/dev/null
[ "$sidecar_launch_path" = "$PATH" ] && become "$@"
set -f
IFS=:
for sidecar_launch_folder in $sidecar_launch_path; do
    sidecar_launch_program=$sidecar_launch_folder/$1
    if [ -n "$sidecar_launch_folder" ] && [ -f "$sidecar_launch_program" ] && [ -x "$sidecar_launch_program" ]; then
        shift
        become "$sidecar_launch_program" "$@"
    fi
done
become "$@"
