"""Asks git what it tracks and ignores in a folder of the host. Every function blocks."""

import os
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.workspace import git
from harness.workspace.paths import folders_above, is_within, with_folders


@dataclass(frozen=True, slots=True)
class Listing:
    """The paths that git tracks and ignores in one work tree, relative to the tree's top."""

    kept: frozenset[str]
    """What git tracks or would add, and the folders above that."""
    tracked: frozenset[str]
    """What git tracks, and the folders above that."""
    ignored: frozenset[str]
    """What git ignores. A folder that is ignored as a whole stands for all that is in it."""

    def ignores(self, path: str, is_folder: bool) -> bool:
        path = _composed(path)
        if path in self.kept:
            return False
        # Git lists no empty folder as kept.
        if is_folder:
            return is_within(path, self.ignored)
        return True

    def tracks(self, path: str) -> bool:
        return _composed(path) in self.tracked


def is_work_tree(folder: Path) -> bool:
    """Return whether the folder is the top of a repository, a linked work tree or a submodule."""
    if not (folder / ".git").exists():
        return False
    arguments = ["rev-parse", "--resolve-git-dir", str(folder / ".git")]
    return git.run(f"read {folder}", arguments).returncode == 0


def is_git_directory(folder: Path) -> bool:
    """Return whether the folder holds a repository's own data, whatever it is named."""
    return all(os.path.lexists(folder / name) for name in ("HEAD", "objects", "refs"))


def work_tree_of(folder: Path) -> tuple[Path, Listing] | None:
    """Return the top and the listing of the work tree whose rules hold for a folder, if any."""
    for top in (folder, *folder.parents):
        if is_work_tree(top):
            listing = list_repository(top)
            # A folder that its repository ignores as a whole was still asked for by name.
            if top == folder or not listing.ignores(folder.relative_to(top).as_posix(), True):
                return top, listing
            break
    return None


def list_repository(top: Path) -> Listing:
    return _list(top / ".git", top)


def list_plain_folder(top: Path) -> Listing:
    """Return what git would make of the folder if it were a new repository."""
    with _new_git_directory(top) as empty:
        return _list(empty, top)


def ignored_among(folder: Path, files: list[str]) -> set[str]:
    """Return those of these paths in a folder that git would ignore. They need not exist."""
    folder = folder.resolve()
    for nested in {above for path in files for above in folders_above(path)}:
        if not (folder / nested).is_symlink() and is_work_tree(folder / nested):
            # A submodule has its own rules.
            inside = [path for path in files if path.startswith(f"{nested}/")]
            found = ignored_among(folder / nested, [path[len(nested) + 1 :] for path in inside])
            others = ignored_among(folder, sorted({*files} - {*inside}))
            return others | {f"{nested}/{path}" for path in found}
    work_tree = work_tree_of(folder)
    with _new_git_directory(folder) as git_directory:
        top = folder
        if work_tree is not None:
            top, git_directory = work_tree[0], work_tree[0] / ".git"
        # Git refuses to judge a path that is behind a link or in a submodule by the index.
        asked = {
            f"./{(folder / path).relative_to(top).as_posix()}": path
            for path in files
            if not any((folder / above).is_symlink() for above in folders_above(path))
        }
        arguments = [*_place(git_directory, top), "check-ignore", "--no-index", "-z", "--stdin"]
        done = git.run(f"read {top}", arguments, git.as_input(list(asked)))
    if done.returncode > 1:
        raise git.failure(f"read {top}", done)
    return {asked[name] for name in git.names_in(done.stdout)}


@contextmanager
def _new_git_directory(top: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as empty:
        git.output(f"read {top}", ["init", "--quiet", "--bare", "--template=", empty])
        yield Path(empty)


def _place(git_directory: Path, top: Path) -> list[str]:
    return ["-C", str(top), f"--git-dir={git_directory}", f"--work-tree={top}"]


def _list(git_directory: Path, top: Path) -> Listing:
    def paths(*options: str) -> set[str]:
        arguments = [*_place(git_directory, top), "ls-files", "-z", *options]
        names = git.names_in(git.output(f"read {top}", arguments))
        return {_composed(name.removesuffix("/")) for name in names}

    tracked = frozenset(with_folders(paths("--cached")))
    untracked = with_folders(paths("--others", "--exclude-standard"))
    ignored = paths("--others", "--exclude-standard", "--ignored", "--directory")
    return Listing(tracked | untracked, tracked, frozenset(ignored))


def _composed(path: str) -> str:
    """Normalise a path, as on macOS git and the file system may spell an accent in two ways."""
    return unicodedata.normalize("NFC", path)
