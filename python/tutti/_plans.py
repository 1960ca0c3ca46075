"""Plans, which are algorithms as data, and explanations of which algorithm runs."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable
from typing import Literal, NamedTuple

from . import _native


class Choice(NamedTuple):
    """An algorithm for a call, with its predicted time. One that cannot serve the call has no blocks and no time."""

    algorithm: str
    microseconds: float
    blocks: int
    ruled_out: str | None = None


class Explanation(NamedTuple):
    winner: Choice | None
    candidates: list[Choice]
    reason: str
    hardware: str
    settings: str


def explain(collective: str, nbytes: int, *, ranks: int = 0, hosts: int = 0) -> Explanation:
    """What `tutti explain` says of a call whose larger buffer has that size. It needs no communicator."""
    winner, rows, reason, hardware, settings = _native.explain_model(collective, nbytes, ranks, hosts)
    candidates = [Choice(*row) for row in rows]
    return Explanation(candidates[winner] if winner >= 0 else None, candidates, reason, hardware, settings)


class Plan:
    """An algorithm that is proven to compute its collective. The attributes are those of C's tutti_plan_info."""

    def __init__(self, plan: object) -> None:
        """Use load() or generate()."""
        self._plan = plan
        info = _native.describe_plan(plan)
        self.name, self.declined, self.collective, self.ranks, self.root = info[:5]
        self.chunks, self.blocks, self.steps, self.min_bytes, self.max_bytes = info[5:]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Reads MSCCL's XML, MSCCL++'s JSON or Tutti's own form."""
        return cls(_native.load_plan(os.fsencode(path)))

    @classmethod
    def generate(cls, algorithm: str, collective: str, domains: Iterable[int], *, root: int = 0) -> Plan:
        """A built-in algorithm such as "ring", for domains with these numbers of ranks."""
        return cls(_native.generate_plan(algorithm, collective, array("i", domains).tobytes(), root))

    def write(self, format: Literal["text", "json", "svg"] = "text") -> str:
        """The JSON is Tutti's own form, which load() reads."""
        return _native.write_plan(self._plan, format)

    def __repr__(self) -> str:
        return f"<tutti.Plan: {self.name}, {self.collective} on {self.ranks} ranks>"
