"""Selects the files that a workspace gets from the folder that seeds it.

Whatever is selected can reach the model and the log. So the selection leaves out what git ignores,
env files and git's credentials. Every function here blocks.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from harness.workspace import git
from harness.workspace.folder import Folder
from harness.workspace.protocol import File, Stat

_SECRET_FILE = re.compile(
    r"""
    \.env(rc)?([._~-].*)? | .*\.env(\.(local|bak|old|orig)|~)? | \.flaskenv | \.dev\.vars(\..*)?
    | \.git-credentials | \.gitcookies | \.gitconfig | [._]netrc
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_FOLDER = re.compile(r"\.envs?([._-].*)?|\.direnv", re.IGNORECASE)
_TEMPLATE = re.compile(r"(.*[._-])?(example|sample|template|dist)(\.env)?", re.IGNORECASE)
"""An env file that lists the variables for others to fill in. A project's set-up needs it."""


class SeedRules(Protocol):
    """The settings of a workspace that decide what is seeded."""

    @property
    def max_file_size(self) -> int: ...

    def is_ignored(self, path: str, is_folder: bool) -> bool:
        """Return whether the patterns in `ignore` leave the path out."""

    def is_included(self, path: str, is_folder: bool) -> bool:
        """Return whether a `!` pattern asks for the path, or for a folder above it."""

    def is_named(self, path: str, is_folder: bool) -> bool:
        """Return whether a `!` pattern asks for the path itself."""


@dataclass(frozen=True, slots=True)
class _WorkTree:
    """A tree of ordinary files, from which what git ignores is left out."""

    top: Path
    listing: git.Listing | None
    """This is None if git is not installed, which is an error only once a .gitignore is found."""


@dataclass(frozen=True, slots=True)
class _GitDirectory:
    """A repository's own data, such as `.git`, of which only what git needs is seeded."""

    top: Path


_Owner: TypeAlias = _WorkTree | _GitDirectory
"""The tree that a folder belongs to, whose rules decide which of its entries are seeded."""


class SeedFolder:
    """A folder of the host that seeds a workspace, seen without its secrets and ignored files."""

    def __init__(self, root: Path, workspace: SeedRules) -> None:
        self._root = root.resolve()
        self._folder = Folder(self._root)
        self._workspace = workspace
        self._owners: dict[Path, _Owner] = {}
        """The owner of each folder that the scan has entered."""

    def scan(self) -> dict[str, Stat]:
        """Return what is to be seeded. Raises `WorkspaceError` if git cannot answer."""
        self._owners = {self._root: _owner_of_seed(self._root)}
        return self._folder.scan(self._skip)

    def read(self, path: str) -> File | None:
        """Return a file that `scan` listed, less the credentials that git keeps in it."""
        file = self._folder.read(path, self._workspace.max_file_size)
        if file is None or file.kind not in ("file", "executable"):
            return file
        place = self._root / path
        is_gits_own = self._owners[place.parent] == _GitDirectory(place.parent)
        if is_gits_own and place.name in ("config", "config.worktree"):
            return File(file.kind, git.shared_settings(file.data, place))
        if place.name == ".gitmodules":
            return File(file.kind, git.without_credentials(file.data))
        return file

    def _skip(self, path: str, is_folder: bool) -> bool:
        if self._workspace.is_ignored(path, is_folder):
            return True
        place = self._root / path
        owner = self._owners[place.parent]
        if isinstance(owner, _GitDirectory):
            is_left_out = not _is_shared(place.relative_to(owner.top), is_folder)
        else:
            is_left_out = self._is_left_out(path, is_folder, owner)
        if is_left_out or not is_folder:
            return is_left_out
        self._owners[place] = _owner_inside(place, owner)
        # The reftable format keeps reflogs, which can hold tokens, in the same files as the refs.
        return self._owners[place] == _GitDirectory(place) and (place / "reftable").exists()

    def _is_left_out(self, path: str, is_folder: bool, tree: _WorkTree) -> bool:
        place = self._root / path
        if _is_secret(place, is_folder):
            return not self._workspace.is_named(path, is_folder)
        if place.name == ".git" or self._workspace.is_included(path, is_folder):
            return False
        if tree.listing is not None:
            return tree.listing.ignores(place.relative_to(tree.top).as_posix(), is_folder)
        if place.name == ".gitignore":
            raise git.NotInstalled
        return False


def _owner_of_seed(root: Path) -> _Owner:
    if git.is_git_directory(root):
        return _GitDirectory(root)
    for top in (root, *root.parents):
        if git.is_work_tree(top):
            listing = git.list_repository(top)
            # A seed that its repository ignores as a whole was still asked for by name.
            if top == root or not listing.ignores(root.relative_to(top).as_posix(), True):
                return _WorkTree(top, listing)
            break
    if git.is_installed():
        return _WorkTree(root, git.list_plain_folder(root))
    return _WorkTree(root, None)


def _owner_inside(folder: Path, outer: _Owner) -> _Owner:
    if git.is_git_directory(folder) and not _is_tracked(folder, outer):
        return _GitDirectory(folder)
    if isinstance(outer, _WorkTree) and git.is_work_tree(folder):
        return _WorkTree(folder, git.list_repository(folder))
    return outer


def _is_tracked(folder: Path, owner: _Owner) -> bool:
    """Return whether the folder is committed, as a bare repository in a test's fixtures can be."""
    if isinstance(owner, _GitDirectory) or owner.listing is None:
        return False
    return owner.listing.tracks(folder.relative_to(owner.top).as_posix())


def _is_shared(path: Path, is_folder: bool) -> bool:
    # Each submodule's git directory is somewhere below this one, and is judged on its own.
    if path.parts[0] == "modules":
        return is_folder
    return git.is_shared_data(path.as_posix())


def _is_secret(place: Path, is_folder: bool) -> bool:
    if is_folder:
        return _SECRET_FOLDER.fullmatch(place.name) is not None
    if place.match(".config/git/c*"):
        return place.name in ("config", "credentials")
    return bool(_SECRET_FILE.fullmatch(place.name)) and not _TEMPLATE.fullmatch(place.name)
