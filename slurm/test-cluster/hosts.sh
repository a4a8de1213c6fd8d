# shellcheck shell=bash
# The test cluster's hosts. Each is a set of namespaces on this machine.

add_hosts() {
    printf '127.0.0.1 localhost\n%s.1 %s\n' "$NET" "$(hostname)" >"$STATE/hosts"
    ip link add "$NAME-br" type bridge
    ip address add "$NET.1/24" dev "$NAME-br"
    ip link set "$NAME-br" up
    add_host "$HEAD" 2
    add_host "${NODES[0]}" 11
    add_host "${NODES[1]}" 12
    install -d -o "$LOGIN" -m 700 "$DISKS"/{login,"$HEAD","${NODES[0]}","${NODES[1]}"}
    mkdir "$DISKS/small"
    mount -t tmpfs -o size=64m,mode=1777 tmpfs "$DISKS/small"
    mknod -m 666 "$DISKS/fuse" c 10 229
    mkdir -p "/run/user/$(id -u "$LOGIN")" /dev/mqueue # Podman needs both.
    # These are the folders that the user must be able to reach.
    echo "$ROOT" >"$STATE/shared"
    [[ ! -e $ROOT/.venv ]] || python_prefix >>"$STATE/shared"
}

python_prefix() { "$ROOT/.venv/bin/python" -c 'import sys; print(sys.base_prefix)'; }

# add_host HOST LAST_OCTET
add_host() {
    ip netns add "$1"
    ip link add "$1-veth" type veth peer name eth0 netns "$1"
    ip link set "$1-veth" master "$NAME-br" up
    ip -n "$1" address add "$NET.$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    echo "$NET.$2 $1" >>"$STATE/hosts"
}

# furnish HOST: in a private mount namespace, give the user what a site's hosts would.
furnish() {
    local folder closed descriptor
    local -A opened=() covers=()
    mount --bind "$DISKS/fuse" /dev/fuse
    mount --bind "$DISKS/$1" "/run/user/$(id -u "$LOGIN")"
    # The checkout or its Python may lie in a folder that is closed to others, such as /root. That
    # folder is covered by an empty one, in which only those two appear again.
    while read -r folder; do
        closed=$(first_closed_above "$folder")
        [[ $closed ]] || continue
        exec {descriptor}<"$folder"
        opened[$folder]=$descriptor covers[$closed]=1
    done <"$STATE/shared"
    for closed in "${!covers[@]}"; do mount -t tmpfs -o mode=755 tmpfs "$closed"; done
    for folder in "${!opened[@]}"; do
        descriptor=${opened[$folder]}
        (umask 022 && mkdir -p "$folder")
        mount --no-canonicalize --rbind "/proc/$$/fd/$descriptor" "$folder"
        exec {descriptor}<&-
    done
    mount --make-rshared /
}

first_closed_above() {
    local folder=$1 parents=()
    while folder=${folder%/*} && [[ $folder ]]; do parents=("$folder" "${parents[@]}"); done
    find "${parents[@]:-/}" -maxdepth 0 ! -perm -o+x -print -quit
}

# inside_host HOST COMMAND...
inside_host() {
    local memory
    hostname "$1"
    mount --bind "$STATE/hosts" /etc/hosts
    mount --bind /dev/null /etc/resolv.conf
    mount -t sysfs sysfs "$STATE/sys"
    mount --bind "$STATE/sys/class/net" /sys/class/net
    mount --bind "$STATE/sys/devices/virtual/net" /sys/devices/virtual/net
    # slurmd looks for slurmstepd where Debian installs it.
    if [[ $2 == slurmd ]]; then
        mount -t overlay -o "lowerdir=$TOOLS/slurm-$SLURM/programs:/usr/sbin" overlay /usr/sbin
        # Slurm makes its cgroups at the top of the tree. Making ours the top keeps the jobs under
        # any memory limit that this script has.
        memory=$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)
        [[ ! $memory ]] || mount --bind "/sys/fs/cgroup/memory$memory" /sys/fs/cgroup/memory
        set -- "$1" unshare ${memory:+--cgroup} "${@:2}"
    fi
    furnish "$1"
    exec "${@:2}"
}

# inside_login [COMMAND...]
inside_login() {
    local home
    [[ -e /run/netns/$HEAD ]] || fail "the cluster is not up. Start it with: $0 up"
    furnish login
    home=$(getent passwd "$LOGIN" | cut -d : -f 6)
    (($#)) || { cd "$home" && set -- bash; }
    exec setpriv --reuid "$LOGIN" --regid "$LOGIN" --init-groups env HOME="$home" USER="$LOGIN" \
        LOGNAME="$LOGIN" XDG_RUNTIME_DIR="/run/user/$(id -u "$LOGIN")" \
        PATH="$ROOT/.venv/bin:$PROGRAMS:/usr/local/bin:/usr/bin:/bin" "$@"
}

# start_daemon HOST COMMAND...: it runs in /, because the caller's folder may be removed.
start_daemon() {
    setsid --fork env --chdir=/ "$ROOT/slurm/test-cluster.sh" on "$@" </dev/null >>"$STATE/log/$1.$2.log" 2>&1
}

# crash HOST: kill what runs in that host's network namespace, and nothing else.
# On a node that dies, no process sees another's end. If srun's helper did, it would have the other
# nodes' tasks killed. So all are stopped first, and killed children first: a parent's death would
# wake its stopped children.
crash() {
    local pids
    while pids=$(ip netns pids "$1" | paste --serial --delimiters=,) && [[ $pids ]]; do
        ps -H -o pid= -p "$pids" | xargs kill -STOP 2>/dev/null || true
        ps -H -o pid= -p "$pids" | tac | xargs kill -KILL 2>/dev/null || true
        sleep 0.05
    done
}

# set_link cut|slow|whole: a cut link drops packets without a word, since they go to a wrong address.
set_link() {
    local at
    for at in 0 1; do
        ip -n "${NODES[at]}" neighbour delete "$NET.$((12 - at))" dev eth0 2>/dev/null || true
        tc -n "${NODES[at]}" qdisc delete dev eth0 root 2>/dev/null || true
        case $1 in
            cut) ip -n "${NODES[at]}" neighbour replace "$NET.$((12 - at))" lladdr 02:00:00:00:00:99 dev eth0 ;;
            slow) tc -n "${NODES[at]}" qdisc add dev eth0 root tbf rate 1mbit burst 32k latency 1s ;;
        esac
    done
}

set_controller() {
    local pid
    if [[ $1 == start ]]; then
        start_daemon "$HEAD" slurmctld -D
        wait_for 60 scontrol show partition
    else
        pid=$(<"$STATE/slurmctld.pid")
        kill "$pid"
        wait_for 60 test ! -e "/proc/$pid/exe"
    fi
}
