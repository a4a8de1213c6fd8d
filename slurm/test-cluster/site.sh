# shellcheck shell=bash
# The test cluster's configuration: the limits and customs that real sites have.

write_config() {
    local plugins
    plugins=$(echo "$TOOLS/slurm-$SLURM"/usr/lib/*/slurm-wlm)
    cat >"$SLURM_CONF" <<CONF
ClusterName=$NAME
SlurmctldHost=$HEAD($NET.2)
SlurmUser=root
PluginDir=$plugins
StateSaveLocation=$STATE/state
SlurmdSpoolDir=$STATE/spool/%n
SlurmctldPidFile=$STATE/slurmctld.pid
SlurmdPidFile=$STATE/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/$PROCTRACK
JobSubmitPlugins=lua
WaitTime=5

# The nodes claim more than the machine has, so no task is bound to cores.
SlurmdParameters=config_overrides
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
GresTypes=gpu

# Short delays. cred_expire is how long a requeued job waits before it may start again.
AuthInfo=socket=$STATE/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdTimeout=10
KillWait=10
ReturnToService=2

# A job in "high" preempts jobs in "low" and "scavenge". Users can't see the second of those.
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=${NAME}[1-2] NodeAddr=$NET.[11-12] CPUs=64 RealMemory=128000 Gres=gpu:4
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=10 MaxTime=1-0
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF MaxTime=60
PartitionName=gpu Nodes=ALL PriorityTier=1 PreemptMode=OFF
PartitionName=scavenge Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=10 Hidden=YES AllowGroups=$LOGIN
CONF
    printf 'CgroupPlugin=autodetect\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n' >"$STATE/cgroup.conf"
    cp "$PARTS/job_submit.lua" "$STATE"
    # To Slurm a GPU is a device file. These are copies of /dev/null.
    for gpu in 0 1 2 3; do mknod "$STATE/gpu$gpu" c 1 3; done
    echo "Name=gpu File=$STATE/gpu[0-3]" >"$STATE/gres.conf"
}

# The user has the accounts "lab" and "other". The QOS "short" allows ten minutes, and one job at
# a time. A second cluster with no nodes shares the database: with SLURM_CONF set to its
# configuration, jobs reach this one only through --clusters.
start_accounting() {
    # A server that starts removes the temporary tables that it finds, even those of another.
    local database=(--no-defaults --user=root --datadir="$DISKS/database" --tmpdir="$DISKS")
    database+=(--innodb-log-file-size=8M)
    cat >>"$SLURM_CONF" <<CONF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$NET.2
AccountingStoragePass=$STATE/munge.socket
AccountingStorageEnforce=associations,limits,qos
CONF
    install -m 600 /dev/stdin "$STATE/slurmdbd.conf" <<CONF
AuthInfo=socket=$STATE/munge.socket
$(grep ^PluginDir "$SLURM_CONF")
DbdHost=$HEAD
SlurmUser=root
PidFile=$STATE/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
CONF
    # The database listens only on the controller's own loopback interface.
    mariadb-install-db "${database[@]}" --skip-test-db >"$STATE/log/mariadb-install-db.log" 2>&1 ||
        fail "the accounting database can't be made. The logs are in $STATE/log."
    mkdir "$DISKS/database/slurm_acct_db"
    start_daemon "$HEAD" mariadbd "${database[@]}" --skip-grant-tables --bind-address=127.0.0.1 \
        --socket="$DISKS/database/socket" --innodb-flush-log-at-trx-commit=0
    wait_for 30 grep -q 'ready for connections' "$STATE/log/$HEAD.mariadbd.log"
    start_daemon "$HEAD" slurmdbd -D
    wait_for 60 sacctmgr show cluster
    account add cluster "$NAME"
    account add cluster "${NAME}b"
    account add qos short MaxWall=10 MaxJobsPerUser=1 Flags=DenyOnLimit
    account add account lab,other
    account add user "$LOGIN" Account=lab,other DefaultAccount=lab QOS=normal,short

    mkdir "$STATE/state-b"
    sed -E -e "s/^ClusterName=.*/&b/; s/^(StateSaveLocation|SlurmctldPidFile)=.*/&-b/" \
        -e '/^(NodeName|PartitionName)/d; $ a SlurmctldPort=6827' "$SLURM_CONF" >"$STATE/second.conf"
    start_daemon "$HEAD" slurmctld -D -f "$STATE/second.conf"
}

account() { sacctmgr --immediate "$@" >>"$STATE/log/sacctmgr.log"; }
