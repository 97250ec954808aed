import pytest

from common.data.shards import find_files


def make(root, files, links=None):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, target in (links or {}).items():
        (root / name).symlink_to(target)


def found(root, pattern="", **settings):
    files = find_files("data.path", str(root / pattern), **settings)
    return [file.relative_to(root).as_posix() for file in files]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*", "**/*.txt", "*/*.txt"])
def test_links_neither_repeat_nor_reorder_files(tmp_path, pattern):
    links = {"current": "v2", "v1/next": "../v2", "v2/previous": "../v1", "v2/also": "../v1"}
    make(tmp_path, ["v1/b.txt", "v2/c.txt"], links | {"v1/a.txt": "../v2/c.txt"})
    assert found(tmp_path, pattern) == ["v1/b.txt", "v2/c.txt"]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_a_glob_picks_what_the_folder_would(tmp_path, pattern):
    clutter = ["README.md", "cover.png", "__MACOSX/a.txt", ".git/a.txt", "b/LICENSE.txt"]
    make(tmp_path, ["beside.txt", "elsewhere/d.txt"])
    corpus = tmp_path / "corpus"
    make(corpus, ["a.jsonl", "b/c.parquet", *clutter], {"up": "..", "more": "../elsewhere"})
    assert found(corpus, pattern) == ["a.jsonl", "b/c.parquet", "more/d.txt"]


def test_a_glob_can_ask_for_what_a_folder_leaves_out(tmp_path):
    make(tmp_path, ["a.py", "README.md", "b/c.py", "b/README.md", "d/wiki_00"])
    assert found(tmp_path, "**/*.py") == ["a.py", "b/c.py"]
    assert found(tmp_path, "**/README.md") == ["README.md", "b/README.md"]
    assert found(tmp_path, "d/*") == ["d/wiki_00"]


def test_a_table_that_describes_the_books_is_not_one_of_them(tmp_path, capsys):
    make(tmp_path, ["a.txt"])
    (tmp_path / "metadata.csv").write_text("file,title\na.txt,A\n")
    (tmp_path / "more.csv").write_text("id,Text\n1,B\n")
    assert found(tmp_path) == ["a.txt", "more.csv"]
    assert "metadata.csv" in capsys.readouterr().err
    assert found(tmp_path, column="title") == ["a.txt", "metadata.csv"]
