#!/bin/sh
# Runs a command beside a private Slurm cluster: the real slurmctld and two slurmd on loopback.
# All of it lives in namespaces of its own, so it meets no other Slurm and leaves nothing behind.
#
# usage: sudo scripts/with-slurm.sh COMMAND [ARGUMENT...]
# needs: apt-get install slurmctld slurmd slurm-client munge iproute2
set -eu

if [ $$ != 1 ]; then
    for tool in slurmctld slurmd srun munged ip; do
        command -v $tool >/dev/null || {
            echo "$tool is missing: apt-get install slurmctld slurmd slurm-client munge iproute2" >&2
            exit 1
        }
    done
    exec unshare --net --uts --pid --mount-proc --kill-child "$0" "$@"
fi

hostname localhost
ip link set lo up
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 192.0.2.1/32 dev lo
state=/run/slurm-test
mount -t tmpfs -o mode=755 tmpfs /run
mkdir $state

export SLURM_CONF=$state/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/slurmctld.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdLogFile=$state/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
NodeName=node0 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17000 CPUs=4
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4
PartitionName=all Nodes=ALL Default=YES
END

(umask 077 && head -c 128 /dev/urandom >$state/munge.key)
munged --key-file=$state/munge.key --socket=$state/munge.socket --pid-file=$state/munged.pid \
    --log-file=$state/munged.log --seed-file=$state/munged.seed
slurmctld
slurmd -N node0
slurmd -N node1

tries=0
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do
    tries=$((tries + 1))
    if [ $tries = 60 ]; then
        echo "Slurm did not come up:" >&2
        tail $state/*.log >&2
        exit 1
    fi
    sleep 0.5
done

"$@"
