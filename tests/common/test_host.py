import pytest

from tokenyard.common.host import available_memory, usable_cores

V2 = {"memory.max": "5000", "memory.stat": "anon 1200\nfile 3000", "cpu.max": "150000 100000"}
V1 = {
    "memory/memory.limit_in_bytes": "5000",
    "memory/memory.stat": "cache 3000\ntotal_rss 1200",
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (available_memory(tmp_path), usable_cores(tmp_path)) == (3800, 1)


def test_no_limit_is_no_limit(tmp_path):
    (tmp_path / "memory.max").write_text("max")
    (tmp_path / "cpu.max").write_text("max 100000")
    assert available_memory(tmp_path) > 1 << 20 and usable_cores(tmp_path) == usable_cores(tmp_path / "absent")
