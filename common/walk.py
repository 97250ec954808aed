"""Walking a folder of runs, which may hold symbolic links to other runs."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def folders_below(
    root: Path, on_error: Callable[[OSError], object] | None = None
) -> Iterator[tuple[Path, list[str] | None]]:
    """Yield each visible folder with its file names, or with None if it was already yielded.

    Links are followed last, so that a folder is first found under its own name. A link to a parent
    folder is not followed.
    """
    tops, seen = [root], set()
    for top in tops:
        for parent, folders, files in os.walk(top, onerror=on_error):
            path = Path(parent)
            if (real := path.resolve()) in seen:
                folders.clear()
                yield path, None
                continue
            seen.add(real)
            yield path, files
            folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
            above = {*real.parents, *root.resolve().parents}
            links = filter(Path.is_symlink, (path / folder for folder in folders))
            tops += [link for link in links if link.resolve() not in above]
