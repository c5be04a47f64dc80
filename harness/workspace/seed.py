"""Selects the files that a workspace gets from the folder that seeds it.

Whatever is selected can reach the model and the log. So the selection leaves out what git ignores,
env files, and git's own data with its history and credentials. Every function here blocks.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from harness.workspace import git, ignoring
from harness.workspace.folder import Folder
from harness.workspace.paths import is_git, is_within
from harness.workspace.protocol import File, Stat, WorkspaceError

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
    listing: ignoring.Listing | None
    """This is None if git is not installed, which is an error only once a .gitignore is found."""


class SeedFolder:
    """A folder of the host that seeds a workspace, seen without its secrets and ignored files."""

    def __init__(self, root: Path, workspace: SeedRules, hidden: Collection[str] = ()) -> None:
        """What an earlier scan left out is `hidden`. It stays out until git tracks it."""
        self.prefix: str | None = None
        """The path of the folder in its git repository, if the scan found it to be in one."""
        self.left_out: list[str] = []
        """The files and folders that the scan left out."""
        self._hidden = frozenset(hidden)
        self._root = root.resolve()
        self._folder = Folder(self._root)
        self._workspace = workspace
        self._trees: dict[Path, _WorkTree] = {}
        """For each folder that the scan has entered, the tree whose rules hold in it."""

    def scan(self) -> dict[str, Stat]:
        """Return what is to be seeded. Raises `WorkspaceError` if git cannot answer."""
        root = self._root
        if is_git(root.name) or ignoring.is_git_directory(root):
            raise WorkspaceError(f"{root} is a repository's own data. Seed its work tree.")
        found = ignoring.work_tree_of(root)
        if found is not None:
            self.prefix = "".join(f"{name}/" for name in root.relative_to(found[0]).parts)
            self._trees = {root: _WorkTree(*found)}
        elif git.is_installed():
            self._trees = {root: _WorkTree(root, ignoring.list_plain_folder(root))}
        else:
            self._trees = {root: _WorkTree(root, None)}
        return self._folder.scan(self._skip)

    def read(self, paths: list[str]) -> dict[str, File | None]:
        """Return files that `scan` listed, less the credentials in the URLs of submodules."""
        files = {path: self._folder.read(path, self._workspace.max_file_size) for path in paths}
        for path, file in files.items():
            if file is not None and path.rpartition("/")[2] == ".gitmodules":
                files[path] = File(file.kind, git.without_credentials(file.data))
        return files

    def _skip(self, path: str, is_folder: bool) -> bool:
        if is_git(path):
            return True
        place = self._root / path
        tree = self._trees[place.parent]
        if self._workspace.is_ignored(path, is_folder) or self._is_left_out(path, is_folder, tree):
            self.left_out.append(path)
            return True
        if not is_folder:
            return False
        if ignoring.is_git_directory(place) and not _is_tracked(place, tree):
            return True
        if ignoring.is_work_tree(place):
            tree = _WorkTree(place, ignoring.list_repository(place))
        self._trees[place] = tree
        return False

    def _is_left_out(self, path: str, is_folder: bool, tree: _WorkTree) -> bool:
        place = self._root / path
        if _is_secret(place, is_folder):
            return not self._workspace.is_named(path, is_folder)
        if self._workspace.is_included(path, is_folder):
            return False
        # The agent can edit .gitignore, and must not bring in a secret that way.
        if is_within(path, self._hidden) and not _is_tracked(place, tree):
            return True
        if tree.listing is not None:
            return tree.listing.ignores(place.relative_to(tree.top).as_posix(), is_folder)
        if place.name == ".gitignore":
            raise git.not_installed("to leave out what a seed's .gitignore names")
        return False


def _is_tracked(place: Path, tree: _WorkTree) -> bool:
    """Return whether git tracks it, as it can even a bare repository in a test's fixtures."""
    return tree.listing is not None and tree.listing.tracks(place.relative_to(tree.top).as_posix())


def _is_secret(place: Path, is_folder: bool) -> bool:
    """Return whether this is the name of a place where people keep keys."""
    if is_folder:
        return _SECRET_FOLDER.fullmatch(place.name) is not None
    if place.match(".config/git/c*"):
        return place.name in ("config", "credentials")
    return bool(_SECRET_FILE.fullmatch(place.name)) and not _TEMPLATE.fullmatch(place.name)
