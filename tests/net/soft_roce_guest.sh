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

time test_net_puts NCCL_NET=IB NCCL_IB_HCA=rxe0
time test_net_puts NCCL_NET=IB NCCL_IB_QPS_PER_CONNECTION=2
time test_net_verbs
