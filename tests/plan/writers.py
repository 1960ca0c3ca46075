"""Small algorithms in MSCCL's and MSCCL++'s formats, for tests to load and to damage."""

import json


def step(kind, source="i0", target="o0", count=1, after=(-1, -1), awaited=0):
    return (
        f'type="{kind}" srcbuf="{source[0]}" srcoff="{source[1:]}" dstbuf="{target[0]}" dstoff="{target[1:]}" '
        f'cnt="{count}" depid="{after[0]}" deps="{after[1]}" hasdep="{awaited}"'
    )


def msccl(collective, chunks, ranks, scratch=0, in_place=0, low=0, high=0, protocol="Simple"):
    """`ranks` holds each rank's blocks, as (send, recv, steps). Every element has a line to itself."""
    algo = (
        f'<algo name="test" proto="{protocol}" nchannels="1" nchunksperloop="{chunks}" ngpus="{len(ranks)}" '
        f'coll="{collective}" inplace="{in_place}" outofplace="{1 - in_place}" minBytes="{low}" maxBytes="{high}">'
    )
    lines = [algo]
    for rank, blocks in enumerate(ranks):
        lines.append(f'<gpu id="{rank}" i_chunks="0" o_chunks="0" s_chunks="{scratch}">')
        for number, (send, recv, steps) in enumerate(blocks):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="0">')
            lines += [f'<step s="{place}" {text}/>' for place, text in enumerate(steps)]
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>", ""])


def ring_all_reduce(size, **options):
    def steps(rank):
        chunks = [(rank - hop) % size for hop in range(2 * size - 1)]
        kinds = ["s", *["rrs"] * (size - 2), "rrcs", *["rcs"] * (size - 2), "r"]
        return [step(kind, f"i{chunk}", f"o{chunk}") for kind, chunk in zip(kinds, chunks)]

    return msccl("allreduce", size, [[((r + 1) % size, (r - 1) % size, steps(r))] for r in range(size)], **options)


def pair_all_reduce(after=(0, 1)):
    """One block exchanges the inputs, and another adds."""
    adder = [step("cpy"), step("re", "s0", "o0", after=after)]
    trader = [step("s"), step("r", target="s0", awaited=1)]
    return msccl("allreduce", 1, [[(1 - r, 1 - r, trader), (-1, -1, adder)] for r in range(2)], scratch=1)


def chain(collective, size, root):
    order = [(root + place + (collective == "reduce")) % size for place in range(size)]
    kinds = ["s", *["rrs" if collective == "reduce" else "rcs"] * (size - 2), "rrc" if collective == "reduce" else "r"]
    ranks = [[((r + 1) % size, (r - 1) % size, [step(kinds[order.index(r)])])] for r in range(size)]
    return msccl(collective, 1, ranks, in_place=1)


def op(name, sources=(), targets=(), channel="memory", **more):
    """An operand is a letter and a chunk: i, o or s here, and I or S on the peer."""

    def operand(text):
        where = {"type": text[0]} if text[0].islower() else {"buffer_id": "IS".index(text[0])}
        return {**where, "index": int(text[1:]), "size": 1}

    buffers = {"src_buff": [operand(text) for text in sources], "dst_buff": [operand(text) for text in targets]}
    return {"name": name, "channel_type": channel, "channel_ids": [0], **(buffers if sources else {}), **more}


def mscclpp(blocks_of, protocol="Simple", channel="memory", switch=False):
    """An all-reduce in place of two chunks on two ranks. Block b has channel b."""

    def gpu(rank):
        group = {"channel_type": "switch", "buffer_type": "i", "rank_groups": [{"size": 2, "ranks": [0, 1]}]}
        blocks = [
            {
                "id": number,
                "ops": ops,
                "channels": [{"channel_type": channel, "channel_ids": [number]}]
                + [{"channel_type": "switch", "channel_ids": [0]}] * switch,
                "remote_buffer_refs": [{"access_channel_type": channel, "remote_buffer_ids": [0, 1]}],
            }
            for number, ops in enumerate(blocks_of(rank))
        ]
        return {
            "id": rank,
            "input_chunks": 2,
            "output_chunks": 2,
            "scratch_chunks": 4,
            "threadblocks": blocks,
            "channels": [{"channel_type": channel, "connected_to": [1 - rank] * len(blocks)}] + [group] * switch,
            "remote_buffers": [{"rank": 1 - rank, "type": kind, "access_channel_types": [channel]} for kind in "is"],
            "semaphores": [{"init_value": 0}],
        }

    plan = {"name": "test", "collective": "allreduce", "protocol": protocol, "inplace": True, "gpus": [gpu(0), gpu(1)]}
    return json.dumps(plan, indent=1)


def reading_ops(rank):
    reduction = op("rres", [f"i{rank}", f"I{rank}"], [f"i{rank}", f"I{rank}"])
    return [op("rlxsignal"), op("rlxwait"), op("nop"), reduction, op("nop"), op("signal"), op("wait")]


def packet_ops(rank):
    mine, theirs = f"i{rank}", f"i{1 - rank}"
    return [op("ppkt", [theirs], ["S0"]), op("respkt", [mine, "s0"], [mine, "S1"]), op("upkt", ["s1"], [theirs])]


def port_blocks(_rank):
    """A pipeline in which one block puts, and a semaphore tells another to add."""
    puts = [op("pws", [f"i{chunk}"], [f"S{chunk}"], "port") for chunk in range(2)]
    mover = [
        *puts,
        op("flush", channel="port"),
        *[op("wait", channel="port")] * 2,
        op("sem_release", semaphore_ids=[0]),
    ]
    adder = [
        op("sem_acquire", semaphore_ids=[0]),
        op("nop"),
        *(op("re", [f"i{c}", f"s{c}"], [f"i{c}"]) for c in range(2)),
    ]
    loop = {"unit_size": 4096, "num_chunks": 1}
    return [[{"name": "pipeline", "iter_context": loop, "ops": ops}] for ops in (mover, adder)]


def group_blocks(rank):
    """Three blocks share the reduction, and the first talks to the peer."""
    barrier = op("barrier", barrier_id=0, num_threadblocks=3)
    ops = reading_ops(rank)
    shares = [[barrier, {**ops[3], "tbg_info": {"tb_id": block, "tbg_size": 3}}, barrier] for block in range(3)]
    return [ops[:2] + shares[0] + ops[-2:], *shares[1:]]


def switch_ops(rank):
    chunk = [{"switch_channel_id": 0, "index": rank, "size": 1}]
    ops = reading_ops(rank)
    return [*ops[:3], {"name": "glres", "channel_type": "switch", "src_buff": chunk, "dst_buff": chunk}, *ops[4:]]
