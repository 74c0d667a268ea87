"""Change detection and debouncing for files that are reloaded while a server runs."""

from functools import partial

import pytest

from authz.common.file_watcher import (
    FileStamp,
    FileWatcher,
    read_directory_stamps,
    read_file_snapshot,
    read_file_stamp,
)


@pytest.fixture
def watched_path(tmp_path):
    watched_path = tmp_path / "policy.toml"
    watched_path.write_text("original")
    return watched_path


@pytest.fixture
def watcher(watched_path):
    return FileWatcher(partial(read_file_snapshot, watched_path))


def poll_watcher_twice(watcher):
    return [watcher.poll_for_change() for _ in range(2)]


def test_unmodified_file_is_not_reported(watcher):
    assert poll_watcher_twice(watcher) == [False, False]


def test_change_is_reported_only_after_two_identical_polls(watched_path, watcher):
    watched_path.write_text("partial")
    assert not watcher.poll_for_change()
    watched_path.write_text("complete")

    assert poll_watcher_twice(watcher) == [False, True]
    assert watcher.polled_snapshot == b"complete"


def test_change_is_reported_until_marked_loaded(watched_path, watcher):
    watched_path.write_text("modified")
    assert poll_watcher_twice(watcher) == [False, True]
    assert watcher.poll_for_change()

    watcher.mark_loaded(watcher.polled_snapshot)

    assert poll_watcher_twice(watcher) == [False, False]


def test_deleted_file_is_reported_as_change(watched_path, watcher):
    watched_path.unlink()

    assert poll_watcher_twice(watcher) == [False, True]
    assert watcher.polled_snapshot is None


def test_request_retry_reports_unmodified_file_until_marked_loaded(watcher):
    watcher.request_retry()
    assert poll_watcher_twice(watcher) == [True, True]

    watcher.mark_loaded(watcher.polled_snapshot)

    assert not watcher.poll_for_change()


def test_has_changed_since_detects_write_between_polls(watched_path, watcher):
    snapshot = watcher.polled_snapshot
    assert not watcher.has_changed_since(snapshot)

    watched_path.write_text("modified")

    assert watcher.has_changed_since(snapshot)


def test_stamp_changes_when_symlink_is_retargeted(watched_path, tmp_path):
    link_path, replacement_path = tmp_path / "link", tmp_path / "replacement.toml"
    replacement_path.write_text("original")
    link_path.symlink_to(watched_path)
    original_stamp = read_file_stamp(link_path)

    link_path.unlink()
    assert read_file_stamp(link_path) == FileStamp(link_path)
    link_path.symlink_to(replacement_path)

    assert read_file_stamp(link_path).inode not in (0, original_stamp.inode)


def test_directory_stamps_list_matching_files_in_path_order(tmp_path):
    for name in "b.json", "a.json", "c.txt":
        (tmp_path / name).touch()

    stamps = read_directory_stamps(tmp_path, "*.json")

    assert [stamp.path.name for stamp in stamps] == ["a.json", "b.json"]
    assert read_directory_stamps(tmp_path / "missing", "*.json") == []
