"""Peers that fail, and waits that are interrupted. Ranks are threads here, which works only if waits free the GIL."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import tutti
from harness import Case, main


class Threads(Case):
    def setUp(self):
        self.pool = ThreadPoolExecutor(4)
        self.addCleanup(self.pool.shutdown)

    def ranks(self, size, **options):
        id = tutti.create_id()
        comms = list(self.pool.map(lambda rank: tutti.Communicator(id, rank, size, **options), range(size)))
        for comm in comms:
            self.addCleanup(comm.abort)
        return comms


class Peers(Threads):
    def test_calls_that_differ(self):
        first, second = self.ranks(2)
        other = self.pool.submit(second.all_reduce, numpy.ones(5))
        x = numpy.ones(4)
        with self.assertRaisesRegex(tutti.MismatchError, "count 4.*count 5|count 5.*count 4"):
            first.all_reduce(x)
        self.assertTrue(numpy.isnan(x).all())
        self.assertIsInstance(other.exception(), tutti.MismatchError)

    def test_a_late_peer(self):
        with self.assertRaisesRegex(TimeoutError, "rank 1"):
            tutti.Communicator(tutti.create_id(), 0, 2, timeout=0.05)

    def test_the_id_of_c_is_enough_on_the_cpu(self):
        id = tutti.create_id()
        other = self.pool.submit(tutti.Communicator, id[:128], 1, 2, device="cpu", timeout=None)
        with tutti.Communicator(id, 0, 2, device="cpu"), other.result() as second:
            self.assertEqual((second.rank, second.size), (1, 2))
        with self.refused("enough only for device='cpu'"):
            tutti.Communicator(id[:128], 0, 1, device="cuda")

    def test_survivors_shrink(self):
        first, second, third = self.ranks(3)
        with self.assertRaises(KeyError), second:
            raise KeyError
        with self.assertRaisesRegex(tutti.PeerError, "rank 1"):
            first.barrier()
        self.assertEqual(first.lost(), [1])

        def go_on(comm):
            with comm.shrink(comm.agree_lost()) as rest:
                return rest.all_reduce(numpy.array([comm.rank + 1]))[0]

        self.assertEqual(list(self.pool.map(go_on, (first, third))), [4, 4])

    def test_a_forgotten_communicator_is_closed(self):
        id = tutti.create_id()
        self.pool.submit(lambda: tutti.Communicator(id, 1, 2).rank)
        with tutti.Communicator(id, 0, 2) as comm, self.assertRaisesRegex(tutti.PeerError, "rank 1 destroyed"):
            comm.barrier()

    def test_another_thread_ends_a_wait(self):
        for end in (tutti.Communicator.revoke, tutti.Communicator.abort):
            first, _ = self.ranks(2)
            waiting = self.pool.submit(first.barrier)
            time.sleep(0.05)
            end(first)
            self.assertIsInstance(waiting.exception(), (tutti.AbortedError, tutti.UsageError))


class CtrlC(Threads):
    def setUp(self):
        super().setUp()
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

    def press(self):
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    def interrupted(self, wait):
        """If Ctrl-C did not end the wait, its timeout would, and Python would raise the same."""
        start = time.monotonic()
        with self.assertRaises(KeyboardInterrupt):
            threading.Thread(target=self.press).start()
            wait()
        self.assertLess(time.monotonic() - start, float(os.environ.get("TUTTI_TIMEOUT", "60")) / 2)

    def test_in_a_collective(self):
        first, _ = self.ranks(2)
        self.interrupted(lambda: first.all_reduce(numpy.ones(4)))

    def test_in_a_group(self):
        def wait():
            with tutti.group():
                one.recv(numpy.ones(4), 1)
                other.barrier()

        one, other = self.ranks(2)[0], self.ranks(2)[0]
        self.interrupted(wait)

    def test_while_ranks_join(self):
        self.interrupted(lambda: tutti.Communicator(tutti.create_id(), 1, 2))

    def test_while_a_buffer_is_set_up(self):
        first, _ = self.ranks(2)
        self.interrupted(lambda: first.symmetric(8))

    def test_while_survivors_agree(self):
        first, _ = self.ranks(2)
        self.interrupted(first.agree_lost)

    def test_in_a_split(self):
        first, _ = self.ranks(2)
        self.interrupted(lambda: first.split(0))

    def test_in_a_split_into_none(self):
        first, _ = self.ranks(2)
        self.interrupted(lambda: first.split(None))
        with self.assertRaisesRegex(tutti.UsageError, "closed"):
            first.barrier()

    def test_under_asyncio(self):
        async def wait():
            first.barrier()

        first, _ = self.ranks(2)
        self.interrupted(lambda: asyncio.run(wait()))

    def test_a_handler_of_the_program_survives_one_and_not_two(self):
        def arrive_after_a_press():
            self.press()
            time.sleep(0.3)
            second.barrier()

        def keep_pressing():
            while not done.wait(0.05):
                os.kill(os.getpid(), signal.SIGINT)

        first, second = self.ranks(2)
        heard, done = [], threading.Event()
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        self.pool.submit(arrive_after_a_press)
        first.barrier()
        self.assertEqual(len(heard), 1)

        pressing = self.pool.submit(keep_pressing)
        self.addCleanup(pressing.result)
        self.addCleanup(done.set)
        with self.assertRaises(tutti.AbortedError):
            first.barrier()


if __name__ == "__main__":
    main()
