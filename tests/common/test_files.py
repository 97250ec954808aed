import errno
import os
import shutil
import sys
from itertools import count

import pytest

from common.base import staging
from common.base.atomic import new_folder, write_text, writing, written_aside
from common.errors import UserError

OLD, NEW = {"a": "old", "b": "old"}, {"a": "new", "c": "new", "marker": "new"}


def make(folder, texts):
    folder.mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text)


def held(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def was_killed(work, before_step):
    """Run `work` in a child, which dies just before its nth rename or removal."""
    if (child := os.fork()) == 0:
        steps = count()

        def die(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == before_step:
                os._exit(9)

        status = 1
        try:
            sys.addaudithook(die)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_while_a_folder_is_replaced_leaves_the_old_or_the_new(
    can_swap, tmp_path, monkeypatch
):
    if not can_swap:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    elif sys.platform != "linux":
        pytest.skip("Only Linux swaps two folders at once.")
    target, seen = tmp_path / "model", []

    def replace():
        with written_aside(target) as aside:
            make(aside, NEW)

    for step in count():
        shutil.rmtree(target, ignore_errors=True)
        make(target, OLD)
        if not was_killed(replace, step):
            break
        if not can_swap:  # the next writer puts the old one back
            with pytest.raises(InterruptedError), written_aside(target):
                raise InterruptedError
        seen.append(held(target))
    assert all(texts in (OLD, NEW) for texts in seen) and held(target) == NEW
    assert NEW in seen and (can_swap or OLD in seen)
    assert not list(tmp_path.glob(".*/*/*"))  # nothing large is left behind


def test_a_folder_that_a_killed_writer_began_to_fill_is_filled_by_the_next(tmp_path):
    def fill():
        with new_folder(out, last="marker") as folder:
            make(folder, NEW)

    halves = 0
    for step in count():
        (out := tmp_path / str(step)).mkdir()
        if not was_killed(fill, step):
            break
        if not (out / "marker").exists():
            halves += bool(held(out))
            fill()
            assert sorted(path.name for path in out.iterdir()) == sorted(NEW)
        assert held(out) == NEW
    assert halves == 2


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_of_a_new_folder_the_first_to_finish_wins_whole(exists, tmp_path):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(UserError, match="is not an empty folder"), new_folder(out) as slow:
        make(slow, OLD)
        with new_folder(out) as quick:
            make(quick, NEW)
        assert held(slow) == OLD
    assert held(out) == NEW and not list(tmp_path.rglob(".*"))


def test_two_writers_of_a_file_do_not_mix(tmp_path):
    with written_aside(tmp_path / "file") as aside, aside.open("w") as slow:
        slow.write("one half, ")
        write_text(tmp_path / "file", "the quick one")
        slow.write("and the other")
    assert held(tmp_path) == {"file": "one half, and the other"}


def test_an_empty_mount_point_is_filled_from_within(tmp_path):
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    inode = (tmp_path / "disk").stat().st_ino
    with new_folder(tmp_path / "disk") as folder:
        assert folder.is_relative_to(tmp_path / "disk")  # nothing can be renamed across disks
        make(folder, {"a": "new"})
    assert (tmp_path / "disk").stat().st_ino == inode
    assert sorted(path.name for path in (tmp_path / "disk").iterdir()) == ["a", "lost+found"]


def test_a_users_partial_files_stay(tmp_path):
    make(tmp_path / ".out.partial", OLD)
    (tmp_path / ".file.partial").write_text("mine")
    write_text(tmp_path / "file", "text")
    with new_folder(tmp_path / "out") as folder:
        make(folder, NEW)
    assert held(tmp_path / ".out.partial") == OLD
    assert (tmp_path / ".file.partial").read_text() == "mine"


def test_the_longest_name_can_be_written_and_a_private_file_stays_private(tmp_path):
    file = tmp_path / ("x" * 255)
    write_text(file, "one")
    file.chmod(0o600)
    write_text(file, "two")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("two", 0o600)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "Free some space"),
        (Exception(f"No space left on device (os error {errno.ENOSPC})"), "Free some space"),
        (
            shutil.Error([("a", "b", f"[Errno {errno.EDQUOT}] Disk quota exceeded")]),
            "Free some space",
        ),
        (OSError(errno.EACCES, "Permission denied"), "Check its permissions"),
    ],
)
def test_a_refused_write_gets_the_advice_that_suits_it(error, advice):
    with pytest.raises(UserError, match=f"out cannot be written: .*\n{advice}"), writing("out"):
        raise error
