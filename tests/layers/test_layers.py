"""scripts/check-layers passes a small tree that keeps the rules, and names each fault that is put into it."""

import subprocess
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/check-layers"
SOUND = {
    "include/tutti.h": "typedef struct tutti_comm tutti_comm;",
    "include/tutti_device.h": '#include "tutti_device/copy.h"',
    "include/tutti_device/copy.h": "#include <stdint.h>",
    "src/base/clock.h": '/* #include "init/comm.h" and struct tutti_comm { */ struct deadline { int end; };',
    "src/base/clock.c": '#include "base/clock.h"',
    "src/base/global_lock.h": "/* The drop-ins share it. */",
    "src/sock/sock.h": '#include "base/clock.h"',
    "src/init/comm.h": '#include "sock/sock.h"\nstruct tutti_comm { int rank; };',
    "src/api/calls.c": '#include "init/comm.h"',
    "src/nccl/comm.c": '#include "base/global_lock.h"\n#include "tutti.h"',
    "cli/topo/view.h": '#include "tutti.h"\nstruct deadline { int end; };',
    "cli/main.c": '#include "topo/view.h"',
}


def check(changes: dict[str, str]) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as root:
        for path, text in {**SOUND, **changes}.items():
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text(text)
        done = subprocess.run([SCRIPT, root], stdout=subprocess.PIPE, text=True, check=False)
    return done.returncode, done.stdout


class Layers(unittest.TestCase):
    def expect(self, changes: dict[str, str], complaint: str) -> None:
        status, output = check(changes)
        self.assertEqual(status, 1)
        self.assertIn(complaint, output)

    def test_a_sound_tree_passes(self) -> None:
        self.assertEqual(check({}), (0, ""))

    def test_an_include_that_points_up(self) -> None:
        for include in '"sock/sock.h"', "<sock/sock.h>", '"../sock/sock.h"':
            self.expect({"src/base/log.c": f"#include {include}"}, "src/base/log.c: includes src/sock/sock.h")
        self.expect({"include/tutti.h": '#include "base/clock.h"'}, "include/tutti.h: includes src/base/clock.h")
        self.expect({"src/other/file.c": ""}, "src/other/file.c: is in no layer")

    def test_a_cycle_through_the_sources(self) -> None:
        files = {"src/base/log.h": "", "src/base/log.c": '#include "clock.h"', "src/base/clock.c": '#include "log.h"'}
        self.expect(files, "src/base/log -> src/base/clock")

    def test_the_communicator_outside_init_and_api(self) -> None:
        files = {"src/init/comm.h": "", "src/sock/sock.h": "struct tutti_comm { int rank; };"}
        self.expect({**files, "src/net/net.c": '#include "sock/sock.h"'}, "src/net/net.c: sees struct tutti_comm")

    def test_a_tag_that_is_defined_twice(self) -> None:
        for text in "struct deadline {\n};", "struct alignas(16) deadline {};":
            self.expect({"src/net/net.c": text}, "src/net/net.c: defines struct deadline, as src/base/clock.h does")

    def test_the_device_header_stands_alone(self) -> None:
        self.expect({"include/tutti_device/copy.h": '#include "tutti.h"'}, "tutti_device.h must stand alone")

    def test_a_front_that_looks_inside(self) -> None:
        for path in "cli/run.c", "python/native/wait.c", "src/nccl/init.c":
            self.expect({path: '#include "base/clock.h"'}, f"{path}: brings src/base/clock.h")
        self.expect({"src/base/global_lock.h": '/* The drop-ins. */\n#include "base/clock.h"'}, "clock.h into nccl")
        self.expect({"cli/run.c": '#include "base/global_lock.h"'}, "does not say at its top why cli shares it")
