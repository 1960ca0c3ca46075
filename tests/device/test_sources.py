"""tutti_device.h under every compiler that it is for, and the programs in the manual."""

import ctypes
import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path

from harness import BUILD, PATIENCE, CommandTest

ROOT = Path(__file__).resolve().parents[2]
ORDERS = ROOT / "tests/device/orders.c"
INCLUDES = (f"-I{ROOT}/include", f"-I{ROOT}/tests")
STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Werror")
NVRTC = next(iter(sorted(Path(os.environ.get("CUDA_INCLUDE", "/absent")).parent.glob("lib*/libnvrtc.so*"))), None)
CLANG = shutil.which("clang-19")


class SourcesTest(CommandTest):
    def compile(self, *words):
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=PATIENCE, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_strict_c_and_cpp(self):
        for language in (("-x", "c", "-std=c11"), ("-x", "c++", "-std=c++11")):
            self.compile("cc", *language, "-pedantic", *STRICT, *INCLUDES, "-fsyntax-only", ORDERS)

    @unittest.skipUnless(CLANG, "clang-19 is not installed")
    def test_hip_orders_at_system_scope_and_copies_wide(self):
        flags = ("-x", "hip", "--offload-arch=gfx942", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-O2", "-S")
        assembly = self.compile(CLANG, *flags, *STRICT, *INCLUDES, "-o", "-", ORDERS)
        for pattern in ("buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "_load_dwordx4", "_store_dwordx4"):
            self.assertIn(pattern, assembly)

    def nvrtc(self, *options):
        library, program, size = ctypes.CDLL(str(NVRTC)), ctypes.c_void_p(), ctypes.c_size_t()
        self.assertEqual(library.nvrtcCreateProgram(ctypes.byref(program), ORDERS.read_bytes(), b"x", 0, None, None), 0)
        words = [word.encode() for word in (*options, *INCLUDES)]
        failed = library.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))

        def fetch(name):
            getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
            text = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{name}")(program, text)
            return text.value.decode()

        self.assertEqual((failed, fetch("ProgramLog")), (0, ""))
        return fetch("PTX")

    @unittest.skipUnless(NVRTC, "NVRTC is not installed")
    def test_nvrtc_has_the_switch_from_hopper_on(self):
        self.assertNotIn("multimem", self.nvrtc("-arch=compute_80", "--std=c++14"))
        ptx = self.nvrtc("-arch=sm_90")
        for form in ("acc::f32.v4.f16x2", "acc::f32.v4.bf16x2", "v4.f32", "f64", "u32", "u64"):
            self.assertIn(f"multimem.ld_reduce.relaxed.sys.global.add.{form} ", ptx)
        for instruction in ("multimem.st.relaxed.sys", "fence.proxy.alias", "st.release.sys", "ld.acquire.sys"):
            self.assertIn(instruction, ptx)

    def test_the_programs_of_the_manual_print_what_it_says(self):
        for page in ("api.md", "kernels.md"):
            text = (ROOT / "docs" / page).read_text()
            (self.folder / "program.c").write_text("".join(re.findall(r"```c\n(.*?)```", text, re.DOTALL)))
            self.compile("cc", *STRICT, *INCLUDES, "program.c", f"-L{BUILD}/lib", "-ltutti", "-o", "program")
            printed = self.tutti("run", "-n", 3, "./program", LD_LIBRARY_PATH=BUILD / "lib").stdout
            (promised,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
            self.assertEqual(sorted(printed.splitlines()), promised.splitlines())

    def test_the_manual_names_every_function(self):
        manual = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/kernels.md").read_text()
        for header in ("tutti.h", "tutti_channels.h", "tutti_device.h", "tutti_device/primitives.h"):
            text = (ROOT / "include" / header).read_text()
            names = set(re.findall(r"^TUTTI_(?:API|INLINE) .*?(tutti_\w*[a-z])\(", text, re.MULTILINE))
            self.assertTrue(names)
            self.assertEqual(names - set(re.findall(r"tutti_\w+", manual)), set(), f"{header} has more than the manual")
