import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """A process group of this process alone, on NCCL where there is a GPU."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()
