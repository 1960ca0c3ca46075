"""tutti status, on made-up jobs: this process answers for all their ranks, as src/health/status_format.h says."""

import json
import os
import random
import re
import socket
import struct
import threading
from collections import Counter
from dataclasses import dataclass, field

from harness import PATIENCE, CommandTest

VERSION, ANSWER, LAST_ANSWER = 3, 1, 2
JOINING, IDLE, QUEUED, WAITING = 4, 5, 7, 8
COLLECTIVE, SEND, RECV = range(3)
SECOND = 10**9
HEAD = struct.Struct("=QIIQQ Q512s")
RECORD = struct.Struct("=QQ6i 5Q2i128s QQq iiQ768s 72s64s1024s128s1024s")


@dataclass
class Rank:
    """Of one communicator."""

    communicator: int
    members: list  # by their ranks in the job
    owner: int
    name: str = ""
    state: int = IDLE
    awaited: tuple = ()  # the job's rank, and the kind of wait
    collectives: int = 1
    sends: Counter = field(default_factory=Counter)
    receives: Counter = field(default_factory=Counter)
    behind: "Rank | None" = None
    waited_lately: float = 0

    def wait(self, peer, kind=COLLECTIVE):
        self.state, self.awaited = WAITING, (peer, kind)
        self.begin(peer, kind)

    def begin(self, peer, kind):
        self.collectives += kind == COLLECTIVE
        if kind != COLLECTIVE:
            (self.sends if kind == SEND else self.receives)[peer] += 1

    def pack(self):
        place, waits = self.members.index, self.state == WAITING
        peer, kind = self.awaited or (self.owner, COLLECTIVE)
        peers = sorted(self.sends | self.receives)
        counts = b"".join(struct.pack("=iII4x", place(each), self.sends[each], self.receives[each]) for each in peers)
        ahead = (self.behind.communicator, 0, self.behind.members.index(self.owner)) if self.behind else (0, 0, 0)
        number = self.collectives * (waits and kind == COLLECTIVE)
        call = f"collective {number}, barrier" if number else f"recv(count 1, int8) from rank {place(peer)}"
        return RECORD.pack(
            *(self.communicator, self.owner + 1, place(self.owner), len(self.members), self.owner, 1000 + self.owner),
            *(self.state, self.communicator == 1, 10 * SECOND, int(self.waited_lately * SECOND), 9 * SECOND * waits),
            *(0, number, waits, 1, struct.pack("=iiQ", place(peer), kind, 9 * SECOND), *ahead),
            *(1, len(peers), self.collectives, counts),
            *(text.encode() for text in (f"node{self.owner // 8}", self.name, "is made up", call * waits, "barrier")),
        )


class Job:
    def __init__(self):
        self.communicators, self.of, self.silent = {}, {}, set()

    def add(self, members, name=""):
        number = len(self.communicators) + 1
        self.communicators[number] = members
        for owner in members:
            self.of.setdefault(owner, []).append(Rank(number, members, owner, name))

    def add_grid(self, *sizes):
        """Each rank gets a communicator for each axis, and none has them all."""
        total, stride = 1, 1
        for size in sizes:
            total *= size
        for axis, size in enumerate(sizes):
            for first in range(total):
                if first // stride % size == 0:
                    self.add(list(range(first, first + size * stride, stride)), f"axis {axis}")
            stride *= size
        return self

    def stall(self, culprit):
        """A step has a collective on each axis in turn."""
        held = {culprit}
        for axis in range(len(self.of[0])):
            for members in {tuple(self.of[owner][axis].members) for owner in held}:
                absent = min(held.intersection(members))
                for owner in set(members) - held:
                    self.of[owner][axis].wait(absent)
            held |= {owner for owner, ranks in self.of.items() if ranks[axis].state == WAITING}

    def step(self, work):
        """Has each rank work that long and then meet on each axis, over and over."""
        clocks = dict.fromkeys(self.of, 0)
        for _ in range(10):
            clocks = {owner: clock + work(owner) for owner, clock in clocks.items()}
            for axis in range(len(self.of[0])):
                met = {owner: max(map(clocks.get, ranks[axis].members)) for owner, ranks in self.of.items()}
                for owner, ranks in self.of.items():
                    ranks[axis].waited_lately += met[owner] - clocks[owner]
                clocks = met

    def answers(self, route):
        owner = 0
        for communicator, first, second in route:
            assert self.communicators[communicator][first] == owner
            owner = self.communicators[communicator][second]
        return [] if owner in self.silent else self.of[owner]


def serve(listener, job):
    with listener.accept()[0] as connection:
        while question := connection.recv(4096):
            _, _, _, number, _, hops, route = HEAD.unpack_from(question)
            ranks = job.answers(struct.iter_unpack("=Qii", route[: 16 * hops]))
            for rank in ranks:
                head = HEAD.pack(VERSION, LAST_ANSWER if rank is ranks[-1] else ANSWER, 0, number, 0, hops, route)
                connection.send(head + rank.pack())


class Verdicts(CommandTest):
    def status(self, job, *flags, timeout=3600):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"\0tutti-status/{os.geteuid()}/{os.getpid()}/0")
            listener.listen()
            listener.settimeout(PATIENCE)
            server = threading.Thread(target=serve, args=(listener, job))
            server.start()
            out = self.tutti("status", "--timeout", timeout, *flags, os.getpid()).stdout
            server.join()
        return out

    def described(self, job, **options):
        (described,) = json.loads(self.status(job, "--json", **options))["jobs"]
        return described

    def test_a_stalled_rank_of_1024_takes_one_screen(self):
        job = Job().add_grid(8, 16, 8)
        job.stall(777)
        lines = self.status(job).splitlines()
        self.assertRegex(lines[0], r"^Verdict: rank 777 of the job \(node97, process 1777\) waits for nobody")
        self.assertRegex(lines[3], r'^  rank 7\d\d waits for rank 777 on "axis 0"')
        self.assertEqual(
            lines[5:],
            [
                "The job has 1024 ranks in 320 communicators:",
                "  ranks 0-767, 776, 778-783, 896-1023: waiting up to 9.0 s in barrier, on a communicator of 8",
                '  ranks 768-775, 784-895: waiting up to 9.0 s in barrier, on "axis 1"',
                "  rank 777: in no call",
            ],
        )

    def test_a_circle_of_1024_receives(self):
        job = Job()
        job.add(list(range(1024)))
        for owner, (rank,) in job.of.items():
            rank.wait((owner + 1) % 1024, RECV)
        lines = self.status(job).splitlines()
        self.assertEqual(lines[0], "Verdict: a deadlock of 1024 waits, which nothing can break.")
        self.assertEqual(lines[8], "  and 1017 more links, which --all shows")
        self.assertEqual(len(lines), 12)
        self.assertEqual(len(re.findall(r"(?m)^  rank \d+ waits for", self.status(job, "--calls", 0))), 1024)

    def test_a_rank_that_is_a_fifth_late_and_an_even_job(self):
        for sizes, late, slow in ((8, 16, 8), 1.2, [45]), ((4, 4, 4), 1, []):
            dice, job = random.Random(1), Job().add_grid(*sizes)
            job.step(lambda owner, dice=dice, late=late: dice.uniform(0.8, 0.85) * (late if owner == 45 else 1))
            ranks = self.described(job)["ranks"]
            self.assertEqual([rank["rank"] for rank in ranks if rank["slow"]], slow)
            self.assertAlmostEqual(ranks[45]["kept_waiting_share"], 0.825 * (late - 1), delta=0.02)

    def test_a_rank_that_takes_no_part_is_not_slow(self):
        job = Job()
        job.add([0, 1, 2, 3])
        job.add([0, 1, 2])
        for owner in range(3):
            job.of[owner][1].waited_lately = 5
        self.assertIn("Slow: nobody", self.status(job))

    def test_metrics_keep_names_as_text(self):
        job = Job()
        job.add([0, 1], 'a"} 1\\\nb')
        job.of[0][0].wait(1)
        job.of[0][0].waited_lately = 5
        samples = [line for line in self.status(job, "--prometheus").splitlines() if not line.startswith("#")]
        job_id, label = f'job_id="{1:016x}"', r'\w+="([^"\\]|\\["\\])*"'
        for sample in samples:
            self.assertRegex(sample, rf"^tutti_\w+{{{label}(,{label})*}} [\d.]+$")
        self.assertIn(f'tutti_job_waiting_ranks{{{job_id},verdict="culprit",culprit="1"}} 1', samples)
        self.assertIn(f'tutti_rank_kept_waiting_ratio{{{job_id},rank="1",host="node0",pid="1001"}} 0.5', samples)
        self.assertIn(f'tutti_rank_slow{{{job_id},rank="1",host="node0",pid="1001"}} 1', samples)
        self.assertIn(rf'tutti_wait_seconds{{communicator="{1:016x}",name="a\"}} 1\\?b",rank="0"}} 9', samples)

    def test_a_rank_that_does_not_answer(self):
        job = Job().add_grid(2, 2)
        job.stall(3)
        job.silent.add(3)
        self.eventually(
            lambda: self.status(job, timeout=1).startswith('Verdict: rank 1 of "axis 0" does not answer.'),
        )

    def test_ranks_that_have_both_made_the_call_are_no_deadlock(self):
        for kinds in (COLLECTIVE, COLLECTIVE), (SEND, RECV):
            job = Job().add_grid(2)
            job.of[0][0].wait(1, kinds[0])
            job.of[1][0].wait(0, kinds[1])
            self.assertEqual(self.described(job)["verdict"]["kind"], "transfer")

    def test_a_rank_that_finishes_joining_between_the_questions_is_shown_once(self):
        job = Job()
        job.add([0, 1])
        job.add([0, 1])
        job.of[0][1].communicator, job.of[0][1].state = 9, JOINING
        job.add([1, 0])
        made = Rank(2, [0, 1], 0)
        job.of[0].pop()
        first, later = list(job.of[0]), [job.of[0][0], made, Rank(3, [1, 0], 0)]
        answers = job.answers
        job.answers = lambda route: (answers(hops) if len(hops) == 1 else later) if (hops := list(route)) else first
        communicators = json.loads(self.status(job, "--json"))["communicators"]
        self.assertEqual([[rank["state"] for rank in each["ranks"]] for each in communicators], [["idle"] * 2] * 3)

    def judge_program(self, dice, swaps):
        """Each of four ranks is caught at any one of its calls, with the later ones queued behind that on a stream."""
        job = Job()
        for _ in range(2):
            job.add(list(range(4)))
        calls = {owner: [] for owner in job.of}
        for _ in range(8):
            axis, (a, b) = dice.randrange(2), dice.sample(range(4), 2)
            if dice.random() < 0.3:
                for owner, own in calls.items():
                    own.append((axis, (owner + dice.randint(1, 3)) % 4, COLLECTIVE))
            else:
                calls[a].append((axis, b, SEND))
                calls[b].append((axis, a, RECV))
        for owner, own in calls.items():
            if swaps:
                dice.shuffle(own)
            if not own:
                continue
            *before, (axis, peer, kind) = own[: 1 if swaps else dice.randint(1, len(own))]
            for earlier, *call in before:
                job.of[owner][earlier].begin(*call)
            job.of[owner][axis].wait(peer, kind)
            job.of[owner][1 - axis].state, job.of[owner][1 - axis].behind = QUEUED, job.of[owner][axis]
        return self.described(job)["verdict"]["kind"]

    def test_no_records_of_a_correct_program_prove_a_deadlock(self):
        self.assertEqual({self.judge_program(random.Random(seed), False) for seed in range(40)} & {"deadlock"}, set())
        self.assertIn("deadlock", {self.judge_program(random.Random(seed), True) for seed in range(5)})
