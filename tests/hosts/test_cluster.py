"""Jobs on three hosts, which are network namespaces on one bridge. $TEST_BUILD is the build folder.

The third host is behind a rate limit. All have a container bridge at the same address, which leads nowhere.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

BIN = Path(os.environ["TEST_BUILD"]).resolve() / "bin"
PATIENCE = 120
ADDRESSES = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
LIMIT_MBIT = 200
FOREIGN = ("NCCL_", "TUTTI_", "SLURM_", "OMPI_", "PMIX_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
ENVIRONMENT.update(TUTTI_DEVICE="cpu", TUTTI_TIMEOUT="60")

holders = []


def on(host):
    return ["nsenter", "--net", "--uts", "--target", str(holders[host].pid)]


def shell(commands, host=None):
    subprocess.run([*([] if host is None else on(host)), "sh", "-ec", commands], check=True, timeout=PATIENCE)


def setUpModule():
    shell("ip link add name hub type bridge; ip link set hub up")
    for host, address in enumerate(ADDRESSES):
        # It holds the namespaces until its input ends, which it does with this process at the latest.
        holder = ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"]
        holders.append(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        unittest.addModuleCleanup(holders[host].communicate)
        holders[host].stdout.readline()
        shell(
            f"ip link add name port{host} type veth peer name eth0 netns {holders[host].pid}; "
            f"ip link set port{host} master hub up"
        )
        shell(
            f"hostname node{host}; ip link add name a0 type veth peer name a1; ip address add 172.17.0.1/16 dev a0; "
            f"ip address add {address}/24 dev eth0; ip address add fd00::{host + 1}/64 dev eth0 nodad; "
            "for name in lo a0 a1 eth0; do ip link set $name up; done; "
            "until [ $(ip link | grep -c 'state UP') = 3 ]; do sleep 0.02; done",
            host,
        )
    limit = f"root tbf rate {LIMIT_MBIT}mbit burst 64k latency 100ms"
    shell(f"tc qdisc add dev port2 {limit}")
    shell(f"tc qdisc add dev eth0 {limit}", 2)


class ClusterTest(unittest.TestCase):
    def start(self, host, *command, stdin=subprocess.DEVNULL, **variables):
        process = subprocess.Popen(
            [*on(host), *map(str, command)],
            env={**ENVIRONMENT, **{name: str(value) for name, value in variables.items()}},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.terminate)
        return process

    def finish(self, process, status=0):
        output, errors = process.communicate(timeout=PATIENCE)
        self.assertEqual(process.returncode, status, output + errors)
        return output

    def start_ranks(self, hosts, *command, **variables):
        """As torchrun would on each host."""
        variables = {"MASTER_ADDR": ADDRESSES[hosts[0]], "MASTER_PORT": 29500, "WORLD_SIZE": len(hosts), **variables}
        return [
            self.start(
                host,
                *command,
                RANK=rank,
                LOCAL_RANK=hosts[:rank].count(host),
                LOCAL_WORLD_SIZE=hosts.count(host),
                **variables,
            )
            for rank, host in enumerate(hosts)
        ]

    def check_bench(self, output, ranks):
        self.assertEqual(len(re.findall(r"#  Rank .* on +node\d", output)), ranks, output)
        self.assertIn("Out of bounds values : 0 OK", output)

    def cut_off(self, host):
        shell(f"ip link set port{host} nomaster")
        self.addCleanup(shell, "for host in 0 1 2; do ip link set port$host master hub; done")
        for other in range(len(ADDRESSES)):
            self.addCleanup(shell, "ip neighbour flush all", other)


class Torchrun(ClusterTest):
    def test_hosts_of_unequal_size_one_behind_a_rate_limit(self):
        size = 4 << 20
        command = [BIN / "tutti", "bench", "-b", size, "-e", size, "-n", 1, "-w", 0]
        outputs = [self.finish(rank) for rank in self.start_ranks([0, 0, 0, 1, 2, 2], *command)]
        self.check_bench(outputs[0], 6)
        # The data did cross the slow link: no algorithm can take less.
        microseconds = float(re.search(rf"^ +{size} +\d+ +float +sum +-1 +([\d.]+)", outputs[0], re.MULTILINE)[1])
        self.assertGreater(microseconds, size * 8 / LIMIT_MBIT / 2)

    def test_ipv6_alone_with_a_fixed_venue_and_a_port_range(self):
        settings = {"NCCL_SOCKET_FAMILY": "AF_INET6", "NCCL_COMM_ID": "[fd00::2]:7000", "TUTTI_JOB": "secret"}
        ranks = self.start_ranks([1, 0, 2], BIN / "endure", TUTTI_PORT_RANGE="6000-6009", **settings)
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "started with 3\n")
        sockets = subprocess.run([*on(1), "ss", "-Htan"], capture_output=True, text=True, check=True).stdout
        self.assertNotRegex(sockets, r"ESTAB.* 10\.0\.0")
        ports = re.findall(r"^LISTEN +\d+ +\d+ +\S+:(\d+)", sockets, re.MULTILINE)
        self.assertTrue(ports and all(port == "7000" or 6000 <= int(port) <= 6009 for port in ports), sockets)

    def test_a_wrong_interface_is_named_with_what_was_tried(self):
        ranks = self.start_ranks([0, 1], BIN / "endure", NCCL_SOCKET_IFNAME="a0")
        for rank in ranks:
            self.assertRegex(self.finish(rank, 1), r"no start: .*172\.17\.0\.1.*NCCL_SOCKET_IFNAME")


class Partitions(ClusterTest):
    def test_the_larger_side_of_a_cut_carries_on_and_the_smaller_does_not(self):
        ranks = self.start_ranks([0, 1, 1, 2, 2], BIN / "endure", TUTTI_TIMEOUT=4)
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "started with 5\n")
        self.cut_off(0)
        for rank in ranks[1:]:
            output = self.finish(rank)
            self.assertRegex(output, r"failed: .*rank 0 is unreachable \(node0 does not answer at ")
            self.assertIn("carried on with 4", output)
        self.assertRegex(self.finish(ranks[0]), r"(?s)failed: .*is unreachable.*gave up: rank 0 has no quorum")

    def test_a_cut_that_heals_after_the_larger_side_has_exited_starts_no_second_job(self):
        ranks = self.start_ranks([0, 1, 2], BIN / "endure", TUTTI_TIMEOUT=4)
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "started with 3\n")
        self.addCleanup(ranks[0].send_signal, signal.SIGCONT)
        ranks[0].send_signal(signal.SIGSTOP)
        self.cut_off(0)
        for rank in ranks[1:]:
            self.assertIn("carried on with 2", self.finish(rank))
        shell("ip link set port0 master hub")
        ranks[0].send_signal(signal.SIGCONT)
        self.assertRegex(self.finish(ranks[0]), "gave up: rank 0 (has no quorum|did not answer)")

    def test_a_cut_that_heals_in_time_is_only_a_delay(self):
        ranks = self.start_ranks([0, 1, 2], BIN / "endure")
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "started with 3\n")
        self.cut_off(1)
        time.sleep(2)
        shell("ip link set port1 master hub")
        ranks[2].kill()
        for rank in ranks[:2]:
            self.assertRegex(self.finish(rank), r"(?s)failed: .*rank 2 .*(killed|exited).*carried on with 2")

    def test_the_last_message_of_a_rank_may_come_long_after_the_news_that_it_has_left(self):
        cue, giver = os.pipe()
        self.addCleanup(os.close, cue)
        with open(giver, "wb"):
            ranks = self.start_ranks([0, 1, 2], BIN / "last_word", stdin=cue, NCCL_SOCKET_FAMILY="AF_INET")
            self.assertEqual(ranks[1].stdout.readline(), "got 1\n")
            # Only this way is cut, so the gossip goes round by the third host.
            self.addCleanup(shell, "ip neighbour flush all nud all", 0)
            shell(f"ip neighbour replace {ADDRESSES[1]} lladdr 02:00:00:00:00:00 dev eth0", 0)
        time.sleep(1)
        shell(f"ip neighbour delete {ADDRESSES[1]} dev eth0", 0)
        self.assertEqual(self.finish(ranks[1]), "got 2\n")


@unittest.skipUnless(shutil.which("mpirun"), "there is no mpirun")
class Mpirun(ClusterTest):
    def mpirun(self, slots, *command, status=0):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        agent = Path(folder.name, "agent")
        cases = "".join(
            f'{address}) exec {" ".join(on(host))} sh -c "$*" ;;\n' for host, address in enumerate(ADDRESSES)
        )
        agent.write_text(f"#!/bin/sh\nhost=$1\nshift\ncase $host in\n{cases}esac\n")
        agent.chmod(0o755)
        hosts = ",".join(f"{address}:{count}" for address, count in zip(ADDRESSES, slots, strict=False))
        settings = {
            "plm_rsh_agent": agent,
            "oob_tcp_if_include": "eth0",
            "btl_tcp_if_include": "eth0",
            "btl": "self,tcp",
            "pml": "ob1",
            "mpi_yield_when_idle": 1,
            "rtc": "^hwloc",
        }
        variables = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        flags = ["--allow-run-as-root", "--bind-to", "none", "--host", hosts, "-np", sum(slots)]
        return self.finish(self.start(0, "mpirun", *flags, *command, TMPDIR=folder.name, **variables), status)

    def test_bench_on_one_host_and_on_three(self):
        for slots in ([8], [4, 1, 3]):
            self.check_bench(self.mpirun(slots, BIN / "tutti", "bench", "-e", "1K", "-f", 32, "-n", 2), 8)

    def test_a_rank_0_that_never_joins_is_named(self):
        script = f'[ $PMIX_RANK = 0 ] && exec sleep {PATIENCE}; TUTTI_TIMEOUT=0.2 exec "$0"'
        output = self.mpirun([1, 1], "sh", "-c", script, BIN / "endure", status=1)
        self.assertIn("no start: rank 0 did not join", output)

    def test_the_collective_tests_run_across_hosts(self):
        self.assertIn("1 passed, 0 failed", self.mpirun([2, 1, 1], BIN / "test_launched", "groups*with_messages"))

    @unittest.skipUnless((BIN / "beside_mpi").exists(), "there is no mpi.h")
    def test_a_program_may_start_mpi_before_or_after(self):
        for order in ("first", "last"):
            self.assertEqual(self.mpirun([2, 1], BIN / "beside_mpi", order), "3 and 3\n" * 3)


if __name__ == "__main__":
    if os.environ.get("IN_OWN_NETWORK"):
        unittest.main()
    isolate = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolate, "ip", "link", "add", "name", "hub", "type", "bridge"], check=False).returncode:
        print("Skipped: this user cannot make a network namespace with a bridge")
        sys.exit(77)
    os.execvpe(isolate[0], [*isolate, sys.executable, "-B", *sys.argv], {**os.environ, "IN_OWN_NETWORK": "1"})
