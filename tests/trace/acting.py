"""Jobs of actor.c. Tests of GPUs use the stand-in driver. For the real one: TEST_GPU=1, and unittest's -k gpu -k replay."""

import contextlib
import json
import os
import signal
import unittest

from harness import BUILD, CommandTest

ACTOR = BUILD / "bin/trace_actor"
STAND_IN = BUILD / "lib/standin"
REAL_GPU = os.environ.get("TEST_GPU") == "1"

if REAL_GPU:
    GPU = {
        "TUTTI_DEVICE": "cuda",
        "TUTTI_TIMEOUT": 8,
        **{name: value for name, value in os.environ.items() if "CUDA_MPS" in name},
    }
else:
    GPU = {"TUTTI_DEVICE": "cuda", "LD_LIBRARY_PATH": STAND_IN}

HAS_GPU = REAL_GPU or (STAND_IN / "libcuda.so.1").exists()
needs_gpu = unittest.skipUnless(HAS_GPU, "this build has no CUDA")


def read_line(process):
    """Without a buffer, which could swallow later lines that communicate() is to return."""
    with open(process.stdout.fileno(), "rb", buffering=0, closefd=False) as stream:
        return stream.readline()


class JobTest(CommandTest):
    def act(self, ranks, script, hosts=1, **variables):
        """Returns the launcher. self.pids has the ranks' processes."""
        words = script.split() if "join" in script else ["*:join", *script.split()]
        process = self.start("run", "-n", ranks, "--hosts", hosts, ACTOR, *words, **variables)
        if REAL_GPU:  # killing a rank whose kernel runs would harm the other clients of MPS
            self.addCleanup(process.wait)
            self.addCleanup(self.release, 1)
            self.addCleanup(self.release, 0)
        self.pids = [pid for _, pid in sorted([*map(int, read_line(process).split())] for _ in range(ranks))]
        return process

    def release(self, number=0):
        (self.folder / f"go{number}").touch()

    def signal_all(self, number):
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self, rank):
        self.addCleanup(self.signal_all, signal.SIGCONT)
        os.kill(self.pids[rank], signal.SIGSTOP)

    def await_states(self, states, pids=None, flags=()):
        """Asks until the ranks are in these states, of which "waiting" needs a list of the awaited in its place."""
        reports = []

        def reached():
            out, _ = self.start("status", "--json", *flags, *(pids or self.pids)).communicate()
            reports.append(json.loads(out or '{"communicators": []}'))
            ranks = [rank for communicator in reports[-1]["communicators"] for rank in communicator["ranks"]]
            return [rank["waits_for"] if rank["state"] == "waiting" else rank["state"] for rank in ranks] == states

        try:
            self.eventually(reached)
        except AssertionError:
            self.fail(f"the ranks never came to {states}: {reports[-1]}")
        return reports[-1]

    def read_trace(self, *flags, folder="trace"):
        """Returns the summary and the spans, each of which gets its rank and its track's name."""
        summary = json.loads(self.tutti("trace", "--json", *flags, folder).stdout)
        events = json.loads((self.folder / summary["output"]).read_text())["traceEvents"]
        names = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["ph"] == "M"}
        spans = [event for event in events if event["ph"] == "X"]
        for span in spans:
            span.update(span["args"], process=names[span["pid"], 0], track=names[span["pid"], span["tid"]])
            span.update(rank=int(span["process"].split()[1]), end=round(span["ts"] + span["dur"], 3))
        return summary, spans

    def assert_nested(self, spans):
        """Perfetto drops a span that overlaps another of its thread without lying inside it."""
        stacks = {}
        for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
            stack = stacks.setdefault((span["pid"], span["tid"]), [])
            while stack and stack[-1] <= span["ts"]:
                stack.pop()
            self.assertLessEqual(span["end"], stack[-1] if stack else span["end"], span)
            stack.append(span["end"])


def pick(spans, *keys, **conditions):
    """The keys' values, in order of time, of the spans that meet the conditions."""
    chosen = [span for span in spans if conditions.items() <= span.items()]
    values = [tuple(span.get(key) for key in keys) for span in sorted(chosen, key=lambda span: span["ts"])]
    return values if len(keys) > 1 else [value for (value,) in values]
