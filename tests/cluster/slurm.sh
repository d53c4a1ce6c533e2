#!/usr/bin/env bash
# Run a command beside a one-node Slurm of its own, as root, with Debian's slurm-wlm and munge installed:
#   tests/cluster/slurm.sh .venv/bin/pytest -m slurm
set -euo pipefail
home=$(mktemp -d)
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
export SLURM_CONF=$home/slurm.conf
node=$(hostname -s)
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
mungekey --create --keyfile="$home/munge.key"
trap 'kill $(jobs -p); wait; rm -rf "$home"' EXIT
munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
    --pid-file="$home/munge.pid" --seed-file="$home/munge.seed" 2> "$home/munge.log" &
until [ -S "$home/munge.socket" ]; do sleep 0.1; done
slurmctld -D 2> "$home/slurmctld.log" &
slurmd -D 2> "$home/slurmd.log" &
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%t 2> /dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$home"/*.log
echo "Slurm did not start" >&2
exit 1
