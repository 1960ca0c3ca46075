#!/bin/sh
# What soft_roce.sh runs in the guest: two adapters, at the ends of one virtual cable.
ip link set lo up
ip link add type veth
for end in 0 1; do
    ip link set "veth$end" mtu 9000 up
    ip address add "10.0.0.$((end + 1))/24" dev "veth$end"
    echo 1 >"/proc/sys/net/ipv4/conf/veth$end/accept_local"
    rdma link add "rxe$end" type rxe netdev "veth$end"
done

test_net_puts NCCL_NET=IB NCCL_IB_QPS_PER_CONNECTION=2
test_net_verbs

# Emulation is slow, so these are samples.
export NCCL_NET=IB TUTTI_DEVICE=cpu TEST_TIMEOUT=180
TEST_HOSTS=ab test_collectives ranks=2 small_and_prime_counts 'float[13]*'
test_collectives hosts=aab a_ring_moves_together
