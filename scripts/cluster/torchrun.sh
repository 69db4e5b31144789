#!/bin/sh
# Tests rankwire under PyTorch's torchrun, on one node and on two network namespaces.
# $TORCHRUN names torchrun if it is not on PATH.
set -eu
# shellcheck source=scripts/cluster/common.sh
. "$(dirname "$0")/common.sh"
TORCHRUN=${TORCHRUN:-torchrun}
needs "pip install torch, or set TORCHRUN" "$TORCHRUN"
isolate
make_nodes
unset RANKWIRE_SECRET

passes "one node needs no secret" "$TORCHRUN" --standalone --nproc-per-node 2 --no-python "$CHECK"
shows 'rank 1 of 2, local rank 1: 0 by shm'

cat >$work/on-both <<END
#!/bin/sh
on() {
    ip netns exec \$1 "$TORCHRUN" --nnodes 2 --node-rank \$2 --nproc-per-node 2 \\
        --master-addr $first --master-port 29500 --no-python "$CHECK"
}
on $second 1 &
on $first 0 && wait \$!
END
chmod +x $work/on-both

passes "two nodes with a secret" env "RANKWIRE_SECRET=$(od -An -N16 -tx8 /dev/urandom)" $work/on-both
shows_two_nodes

fails "two nodes without one are refused" $work/on-both
shows 'RANKWIRE_SECRET'

echo "all passed"
