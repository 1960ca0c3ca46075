"""The plugin, as the installed vLLM loads and calls it, on CPU tensors. Only the platform stands in for a GPU's."""

from torch_ranks import on_ranks  # isort: skip

import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

if not importlib.util.find_spec("vllm"):
    print("Skipped: vLLM is not installed")
    sys.exit(77)

os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import torch
import vllm.platforms
import vllm.plugins
from harness import ROOT, Case, main
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.parallel_state import GroupCoordinator

import tutti  # isort: skip

THEIRS = f"{CudaCommunicator.__module__}.CudaCommunicator"


class Plugin(Case):
    def load(self, names="tutti", communicator=THEIRS):
        """By the entry point that pyproject.toml declares. It gives the communicator that vLLM would then make."""
        platform = type(vllm.platforms.current_platform)
        group, entry = re.search(r'entry-points."(vllm.*)"]\n(.*)', (ROOT / "pyproject.toml").read_text()).groups()
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ),
            mock.patch("sys.path", [folder, *sys.path]),
        ):
            info = Path(folder, "tutti_ccl-0.dist-info")
            info.mkdir()
            (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
            os.environ.pop("VLLM_PLUGINS", None)
            os.environ.update({"VLLM_PLUGINS": names} if names else {})
            platform.get_device_communicator_cls = classmethod(lambda cls: communicator)
            vllm.plugins.plugins_loaded = False
            vllm.plugins.load_general_plugins()
        return platform.get_device_communicator_cls()

    @on_ranks(3, backend="gloo", patience=300)
    def test_a_tensor_parallel_group_reduces_on_tutti(self, rank, size):
        self.load()
        tp, dp = (GroupCoordinator([[0], [1, 2]], rank, "gloo", True, group_name=name) for name in ("tp", "dp"))
        if rank == 0:
            return
        self.assertIsInstance(tp.device_communicator, CudaCommunicator)
        self.assertIsNone(dp.device_communicator.tutti)
        base = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
        with mock.patch("torch.distributed.all_reduce", side_effect=AssertionError):
            for x, expected in ((base * rank, base * 3), ((base * rank).T, base.T * 3)):
                before = x.clone()
                self.assertTrue(torch.equal(tp.all_reduce(x), expected))
                self.assertTrue(torch.equal(x, before))
        self.assertTrue(torch.equal(dp.all_reduce(base * rank), base * 3))
        comm = tp.device_communicator.tutti
        tp.destroy()
        self.assertRaises(tutti.UsageError, comm.barrier)

    def test_it_waits_to_be_named(self):
        self.assertEqual(self.load(names=None), THEIRS)

    def test_it_steps_aside_with_a_warning(self):
        elastic = mock.Mock(**{"parallel_config.enable_elastic_ep": True})
        with self.assertLogs("vllm.tutti", "WARNING") as logs:
            with mock.patch("vllm.__version__", "0.360.1"):
                self.assertEqual(self.load(), THEIRS)
            self.assertEqual(self.load(communicator="another.Communicator"), "another.Communicator")
            with mock.patch("vllm.config.get_current_vllm_config_or_none", return_value=elastic):
                self.assertEqual(self.load(), THEIRS)
        self.assertRegex(" ".join(logs.output), "this is 0.360.1.*another.Communicator.*elastic")


if __name__ == "__main__":
    main()
