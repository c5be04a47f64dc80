"""Asks git what it ignores in a folder, and decides which of git's own data is safe to share.

`seed` uses this to keep ignored files and credentials out of a workspace. Every function blocks.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from harness.workspace.paths import folders_above
from harness.workspace.protocol import WorkspaceError

_SHARED_DATA = re.compile(
    r"""
    HEAD | (ORIG|MERGE|CHERRY_PICK|REVERT)_HEAD | config | config\.worktree
    | index | sharedindex\.\w+ | packed-refs | shallow | refs(/.*)?
    | objects(/(?!info/http-alternates).*)?
    | info(/(exclude|attributes|sparse-checkout))?
    """,
    re.VERBOSE,
)
"""The paths in a git directory that git needs. Reflogs, FETCH_HEAD and hooks can hold tokens."""

_SHARED_SETTINGS = re.compile(
    r"""
    core\.(repositoryformatversion|bare|worktree|filemode|symlinks|ignorecase|precomposeunicode)
    | core\.(autocrlf|eol|logallrefupdates|sparsecheckout|sparsecheckoutcone) | index\.sparse
    | extensions\.\w+ | user\.(name|email)
    | remote\.[^:]+\.(url|fetch|promisor|partialclonefilter)
    | branch\.[^:]+\.(remote|merge)
    | submodule\.([^:]+\.)?(url|active)
    """,
    re.VERBOSE,
)
"""The settings that describe a repository. Any other may hold a credential, or say where one is."""

_URL = re.compile(rb"(?P<scheme>\w://)([^\s]*@)?(?P<place>[^\s?#\"]*)(\?[^\s\"]*)?")


class NotInstalled(WorkspaceError):
    """Seeding a folder needs git, and this worker does not have it."""

    def __str__(self) -> str:
        return (
            "The seed has a repository or a .gitignore, and git is needed to leave out what it "
            "ignores. Install it on this worker, as with `apt install git`."
        )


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
            return not self.ignored.isdisjoint([path, *folders_above(path)])
        return True

    def tracks(self, path: str) -> bool:
        return _composed(path) in self.tracked


def is_installed() -> bool:
    return shutil.which("git") is not None


def is_work_tree(folder: Path) -> bool:
    """Return whether the folder is the top of a repository, a linked work tree or a submodule."""
    if not (folder / ".git").exists():
        return False
    return _run(["rev-parse", "--resolve-git-dir", str(folder / ".git")]).returncode == 0


def is_git_directory(folder: Path) -> bool:
    """Return whether the folder holds a repository's own data, whatever it is named."""
    if folder.name.casefold() == ".git":
        return True
    return all(os.path.lexists(folder / name) for name in ("HEAD", "objects", "refs"))


def is_shared_data(path: str) -> bool:
    """Return whether this path inside a git directory is one that a workspace gets."""
    return _SHARED_DATA.fullmatch(path) is not None


def list_repository(top: Path) -> Listing:
    return _list(top / ".git", top)


def list_plain_folder(top: Path) -> Listing:
    """Return what git would make of the folder if it were a new repository."""
    with tempfile.TemporaryDirectory() as empty:
        _output(["init", "--quiet", "--bare", "--template=", empty], top)
        return _list(Path(empty), top)


def shared_settings(config: bytes, path: Path) -> bytes:
    """Return a config file with only the settings that describe the repository."""
    listed = _output(["config", "--no-includes", "--file", "-", "--list", "-z"], path, config)
    lines = []
    for setting in listed.split(b"\0"):
        key, has_value, value = setting.partition(b"\n")
        if not _SHARED_SETTINGS.fullmatch(os.fsdecode(key)):
            continue
        section, _, rest = key.partition(b".")
        subsection, _, name = rest.rpartition(b".")
        if subsection:
            section += b" " + _quoted(subsection)
        if has_value:
            name += b" = " + _quoted(without_credentials(value))
        lines.append(b"[%s]\n\t%s\n" % (section, name))
    return b"".join(lines)


def without_credentials(text: bytes) -> bytes:
    """Return the text with the user, the password and the query taken out of each URL."""
    return _URL.sub(rb"\g<scheme>\g<place>", text)


def _list(git_directory: Path, top: Path) -> Listing:
    def paths(*options: str) -> set[str]:
        place = ["-C", str(top), f"--git-dir={git_directory}", f"--work-tree={top}"]
        listed = _output([*place, "ls-files", "-z", *options], top)
        names = os.fsdecode(listed).split("\0")
        return {_composed(name.removesuffix("/")) for name in names if name}

    tracked = _with_folders(paths("--cached"))
    untracked = _with_folders(paths("--others", "--exclude-standard"))
    ignored = paths("--others", "--exclude-standard", "--ignored", "--directory")
    return Listing(tracked | untracked, tracked, frozenset(ignored))


def _with_folders(paths: set[str]) -> frozenset[str]:
    return frozenset(paths.union(*map(folders_above, paths)))


def _composed(path: str) -> str:
    """Normalise a path, as on macOS git and the file system may spell an accent in two ways."""
    return unicodedata.normalize("NFC", path)


def _quoted(value: bytes) -> bytes:
    return b'"%s"' % value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")


def _output(arguments: list[str], subject: Path, given: bytes = b"") -> bytes:
    """Run git with `given` as its input. A failure raises an error that names `subject`."""
    done = _run(arguments, given)
    if done.returncode != 0:
        said = without_credentials(done.stderr).decode(errors="replace").strip()
        raise WorkspaceError(f"Git cannot read {subject}: {said}")
    return done.stdout


def _run(arguments: list[str], given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    """Run git so that it starts no program that a repository's settings name."""
    program = shutil.which("git")
    if program is None:
        raise NotInstalled
    # A worker that a git hook started has variables that point to another repository.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
    }
    # A partial clone would otherwise fetch what it lacks.
    env |= {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
    command = [program, "-c", "core.fsmonitor=", *arguments]
    return subprocess.run(command, input=given, env=env, cwd="/", capture_output=True)
