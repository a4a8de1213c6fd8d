#!/bin/bash
# A throwaway Slurm cluster on one Linux machine. Run it as root.
#
#   test-cluster.sh up               install what is missing, start, wait until the nodes are idle
#   eval "$(test-cluster.sh env)"    point this shell at it
#   test-cluster.sh image            build the image from containers/, and print its path
#   test-cluster.sh thin-image       build one in seconds that borrows this machine's .venv
#   test-cluster.sh down             end the daemons and their jobs, remove the network
#   test-cluster.sh install          only install Slurm, munge and Apptainer
#   test-cluster.sh on NODE COMMAND  run a command on a node, outside Slurm
#   test-cluster.sh crash NODE       kill everything on a node
#   test-cluster.sh boot NODE        start it again
#
# This machine is the login node. The controller and the two nodes each have their own network
# and host name, on a bridge with no route out, and share the file system. Each node has two fake
# GPUs: Slurm hands them out and CUDA can't use them, so train with train.device=cpu.
set -euo pipefail

NAME=${TEST_CLUSTER_NAME:-node}                 # the nodes are ${NAME}1 and ${NAME}2; 9 letters at most
NET=${TEST_CLUSTER_NET:-10.231.0}               # .1 is this machine, .2 the controller, .11 and .12 the nodes
PROCTRACK=${TEST_CLUSTER_PROCTRACK:-cgroup}     # or linuxproc, which signals a task's children too
STATE=/run/simclr-hpc-$NAME                     # short, because it holds Unix sockets
ROOT=$(dirname "$(dirname "$(readlink -f "$0")")")
CACHE=$ROOT/.cache
HEAD=${NAME}0
NODES=("${NAME}1" "${NAME}2")

export SLURM_CONF=$STATE/slurm.conf
PATH=$PATH:/usr/sbin:/sbin:$CACHE/apptainer/bin

fail() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "gave up waiting for '$*'. The logs are in $STATE/log."
        sleep 0.1
    done
}

install_tools() {
    if ! { have slurmd && have munged && have ip && have nft && have ps && have mmdebstrap; }; then
        have apt-get || fail "Slurm is missing, and there is no apt-get to install it with."
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
            slurm-wlm munge iproute2 nftables procps mmdebstrap
    fi >&2
    if ! have apptainer; then
        local conda
        conda=$(type -P micromamba mamba conda | head -n 1 || true)
        [[ $conda ]] || fail "Apptainer is missing, and there is no micromamba or conda to install it with."
        "$conda" create --quiet --yes --prefix "$CACHE/apptainer" \
            --override-channels --channel conda-forge apptainer >&2
    fi
}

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

# on HOST COMMAND...
on() {
    # Not "ip netns exec": its fresh /sys has no cgroups. Only the network part is replaced here.
    # shellcheck disable=SC2016
    exec nsenter --net="/run/netns/$1" unshare --uts --mount sh -ec '
        hostname "$2"
        mount --bind "$1/hosts" /etc/hosts
        mount --bind /dev/null /etc/resolv.conf
        mount -t sysfs sysfs "$1/sys"
        mount --bind "$1/sys/class/net" /sys/class/net
        mount --bind "$1/sys/devices/virtual/net" /sys/devices/virtual/net
        shift 2
        exec "$@"' sh "$STATE" "$@"
}

# start_daemon HOST COMMAND...: it runs in /, because the caller's folder may be removed.
start_daemon() { setsid --fork env --chdir=/ "$ROOT/slurm/test-cluster.sh" on "$@" </dev/null >>"$STATE/log/$1.$2.log" 2>&1; }

write_config() {
    cat >"$SLURM_CONF" <<CONF
ClusterName=$NAME
SlurmctldHost=$HEAD($NET.2)
SlurmUser=root
StateSaveLocation=$STATE/state
SlurmdSpoolDir=$STATE/spool/%n
SlurmctldPidFile=$STATE/slurmctld.pid
SlurmdPidFile=$STATE/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/$PROCTRACK

# The nodes claim more than the machine has, so nothing is bound or limited.
SlurmdParameters=config_overrides
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
GresTypes=gpu

# Short delays. cred_expire is how long a requeued job waits before it may start again.
AuthInfo=socket=$STATE/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdTimeout=10
KillWait=10
ReturnToService=2

# A job in "high" preempts jobs in "low".
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=${NAME}[1-2] NodeAddr=$NET.[11-12] CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=10
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF MaxTime=60
CONF
    echo CgroupPlugin=autodetect >"$STATE/cgroup.conf"
    # To Slurm a GPU is a device file. These two are copies of /dev/null.
    mknod "$STATE/gpu0" c 1 3
    mknod "$STATE/gpu1" c 1 3
    echo "Name=gpu File=$STATE/gpu[0-1]" >"$STATE/gres.conf"
}

nodes_are_idle() { [[ $(sinfo --noheader --partition=low --format='%D %T') == "2 idle" ]]; }

up() {
    [[ ! -e /run/netns/$HEAD ]] || fail "the cluster is already up. End it with: $0 down"
    install_tools
    [[ -z $(ip route show "$NET.0/24") ]] || fail "$NET.0/24 is in use. Set TEST_CLUSTER_NET."
    rm -rf "$STATE"
    mkdir -p "$STATE"/{log,spool,state,sys}
    trap down EXIT

    printf '127.0.0.1 localhost\n%s.1 %s\n' "$NET" "$(hostname)" >"$STATE/hosts"
    ip link add "$NAME-br" type bridge
    ip address add "$NET.1/24" dev "$NAME-br"
    ip link set "$NAME-br" up
    add_host "$HEAD" 2
    add_host "${NODES[0]}" 11
    add_host "${NODES[1]}" 12
    write_config

    mungekey --create --keyfile="$STATE/munge.key"
    start_daemon "$HEAD" munged --foreground --socket="$STATE/munge.socket" \
        --key-file="$STATE/munge.key" --pid-file="$STATE/munged.pid" --seed-file="$STATE/munge.seed"
    wait_for 10 munge --no-input --socket="$STATE/munge.socket"
    start_daemon "$HEAD" slurmctld -D
    wait_for 30 scontrol show partition
    for node in "${NODES[@]}"; do start_daemon "$node" slurmd -D; done
    wait_for 30 nodes_are_idle

    trap - EXIT
    echo "The cluster is up. To use it from this shell: eval \"\$($0 env)\""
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

down() {
    local host
    for host in "${NODES[@]}" "$HEAD"; do
        [[ -e /run/netns/$host ]] || continue
        crash "$host"
        ip link delete "$host-veth" 2>/dev/null || true
        ip netns delete "$host"
        find "/sys/fs/cgroup/freezer/slurm_$host" -depth -type d -delete 2>/dev/null || true
    done
    ip link delete "$NAME-br" 2>/dev/null || true
}

print_env() {
    # APPTAINER_NO_PRIVS: as root Apptainer asks for every capability, which a sandbox may lack.
    printf 'export SLURM_CONF=%q\nexport APPTAINER_NO_PRIVS=1\n' "$SLURM_CONF"
    # shellcheck disable=SC2016
    printf 'export PATH="$PATH":%q\n' "$CACHE/apptainer/bin"
}

# Built on a Debian root made here and with the torch that pip gives, so it needs no registry.
build_image() {
    local image base=$CACHE/debian certificates=/etc/ssl/certs/ca-certificates.crt
    image=$CACHE/simclr-$(cat "$ROOT"/containers/*.def | sha256sum | cut -c 1-12).sif
    if [[ ! -e $image ]]; then
        install_tools
        rm -rf "$base" "$CACHE"/simclr-*.sif
        mkdir -p "$CACHE"
        mmdebstrap --quiet --variant=apt --include=ca-certificates bookworm "$base"
        # "unshare -r" builds without root's capabilities, as one user who can't make devices.
        find "$base/dev" -mindepth 1 -delete
        chown -R -h 0:0 "$base"
        unshare -r "$ROOT/.venv/bin/python" -m hpc image "$image" --base "$base" --torch-index pip \
            -- --bind "$certificates:$certificates:ro" --mksquashfs-args '-comp lz4'
        rm -rf "$base"
    fi >&2
    echo "$image"
}

# An image with almost nothing in it. It needs the binds in the site profile that lies beside it.
build_thin_image() {
    local top=$CACHE/thin python=$ROOT/.venv/bin/python packages prefix link
    install_tools
    prefix=$("$python" -c 'import sys; print(sys.base_prefix)')
    packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    rm -rf "$top" "$top.sif"
    mkdir -p "$top"/{dev,etc,proc,sys,tmp,var/tmp,.singularity.d/env}
    touch "$top"/etc/{group,hosts,passwd,resolv.conf}
    for link in bin lib lib64 sbin; do ln -s "usr/$link" "$top/$link"; done
    "$python" -m venv --without-pip "$top/opt/venv"
    echo "$packages" >"$top/opt/venv/lib/${packages##*/lib/}/borrowed.pth"
    install -D /dev/stdin "$top/opt/venv/lib/${packages##*/lib/}/thin_image-1.dist-info/METADATA" \
        <<<$'Name: thin-image\nVersion: 1'
    # shellcheck disable=SC2016
    echo 'export PATH=/opt/venv/bin:$PATH' >"$top/.singularity.d/env/90-environment.sh"
    unshare -r apptainer --quiet build "$top.sif" "$top" >&2
    printf 'container:\n  binds:\n' >"$top.yaml"
    printf '    - %s\n' /usr /etc/alternatives "$prefix" "$packages" | awk '!seen[$0]++' >>"$top.yaml"
    echo "$top.sif"
}

[[ ${1:-} == env || $EUID == 0 ]] || fail "the test cluster needs root, for its network namespaces."
case ${1:-} in
    up) up ;;
    down) down ;;
    env) print_env ;;
    image) build_image ;;
    thin-image) build_thin_image ;;
    install) install_tools ;;
    on) on "${@:2}" ;;
    crash) crash "${2:?which node?}" ;;
    boot) start_daemon "${2:?which node?}" slurmd -D ;;
    *) sed -n '2,/^set /s/^# \?//p' "$0" >&2; exit 2 ;;
esac
