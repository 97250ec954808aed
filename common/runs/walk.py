"""Walking a folder of runs, which may hold links to more of them."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path


def name_below(root: Path, path: Path) -> str:
    return path.relative_to(root).as_posix() if path != root else root.resolve().name


def folders_below(
    root: Path, complain: Callable[[Path, str], object], skip: Collection[str] = ()
) -> Iterator[tuple[Path, list[str] | None]]:
    """Yield each folder with its files, or with None where another path has led to it before.

    Links come last, so that a folder goes by its own name. One that leads upward is not followed.

    Args:
        complain: is told of each folder that cannot be read, and each link that leads nowhere.
        skip: the names of a run's own subfolders that are not entered.
    """

    def unreadable(error: OSError) -> None:
        complain(Path(error.filename), f"It cannot be read: {error.strerror}.")

    tops, seen = [root], set()
    for top in tops:
        for parent, folders, files in os.walk(top, onerror=unreadable):
            path = Path(parent)
            if (real := path.resolve()) in seen:
                folders.clear()
                yield path, None
                continue
            seen.add(real)
            yield path, files
            skipped = skip if "run.json" in files else ()
            folders[:] = sorted(f for f in folders if not f.startswith(".") and f not in skipped)
            above = {*real.parents, *root.resolve().parents}
            links = filter(Path.is_symlink, (path / folder for folder in folders))
            tops += [link for link in links if link.resolve() not in above]
            if "wandb" in path.relative_to(root).parts:  # its links to logs go stale
                continue
            for link in (path / file for file in files if not file.startswith(".")):
                if link.is_symlink() and not os.path.exists(link):  # noqa: PTH110, for a loop
                    complain(link, f"It links to {link.readlink()}, which does not exist.")
