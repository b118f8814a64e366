"""The RAM that a run may take is what its container's limit leaves."""

import pytest
from support import Project

from compile_gate.engine.workers import free_memory

pytestmark = pytest.mark.unit
LIMITED = {
    "v2": {"memory.max": "1000", "memory.stat": "anon 300\nfile 500\nshmem 100"},
    "v1": {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.stat": "total_rss 300\ntotal_cache 600\ntotal_shmem 100",
    },
}


def available_with(files, folder, monkeypatch):
    for name, text in files.items():
        Project(folder).write(name, text)
    monkeypatch.setattr(free_memory, "_CGROUP", folder)
    return free_memory.host_bytes()


@pytest.mark.parametrize("version", LIMITED)
def test_a_limit_counts_and_cached_files_do_not(version, tmp_path, monkeypatch):
    assert available_with(LIMITED[version], tmp_path, monkeypatch) == 600


def test_without_a_limit_the_machines_ram_counts(tmp_path, monkeypatch):
    assert available_with(LIMITED["v2"] | {"memory.max": "max"}, tmp_path, monkeypatch) > 1000
