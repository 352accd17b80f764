"""Atomic writes and XDG directories."""

from modelport.adapters.files import get_xdg_directory, write_atomically


def test_atomic_write_is_private_preserves_symlink_and_removes_temp_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_atomically(tmp_path / "link", b"data")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == (b"data", 0o600)


def test_relative_xdg_directory_is_ignored():
    assert (
        get_xdg_directory("cache", {"HOME": "/h", "XDG_CACHE_HOME": "here"}).as_posix()
        == "/h/.cache/modelport"
    )
