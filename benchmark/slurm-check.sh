#!/usr/bin/env bash
# Runs a grid on a real one-node Slurm of its own, on loopback, and checks that a preempted job and one that is
# warned of its time limit are requeued and resume. It needs root, Debian's slurm-wlm and munge, and 2 cores.
#
#   benchmark/slurm-check.sh FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir "$1"
work=$(realpath "$1")
python=${PYTHON:-.venv/bin/python}
host=$(hostname -s)
mkdir "$work"/{state,spool}

export SLURM_CONF=$work/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2,bf_interval=5
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF

started=()
trap 'scancel --me || true; kill "${started[@]}" 2> /dev/null; wait' EXIT
until_true() { for _ in $(seq 300); do "$@" &> /dev/null && return; sleep 1; done; echo "timed out: $*" >&2; exit 1; }

mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" &> "$work/munged.log" &
started+=($!)
until_true test -S "$work/munge.socket"
slurmctld -D &> "$work/slurmctld.log" &
started+=($!)
slurmd -D &> "$work/slurmd.log" &
started+=($!)
until_true sh -c 'sinfo --noheader --format %t | grep idle'

quick="--preset fast --eval-episodes 2 --max-episode-steps 1000"
"$python" -m benchmark.grid --slurm --cores-per-run 1 --runs "$work/runs" --games Pong Breakout --seeds 1 2 \
    --variant DQN "dqn_per_nstep.py $quick --total-timesteps 12000 --buffer-size 12000" \
    --variant A2C "a2c_atari.py $quick --total-timesteps 16000" &
grid=$!
started+=($grid)

# Both cores go to a job of higher priority, so Slurm itself requeues the runs that had them.
preempted=$work/runs/DQN/PongNoFrameskip-v4/seed-1
until_true test -s "$preempted/metrics.jsonl"
sbatch --quiet --partition urgent --cpus-per-task 2 --mem 1G --output /dev/null --wrap 'sleep 1'

# This is the warning that Slurm sends 90 s before a time limit. The job saves and requeues itself.
warned=$work/runs/DQN/BreakoutNoFrameskip-v4/seed-2
until_true test -s "$warned/metrics.jsonl"
scancel --signal USR2 "$(cat "$warned/slurm-job.txt")"

wait $grid
grep -H "Resuming" "$preempted/output.log"
grep -H "Resuming" "$warned/output.log"
test "$(grep -c ',2.$' "$work/runs/report/scores.csv")" = 4
echo "Both jobs were requeued and resumed, and the report has all 8 runs."
