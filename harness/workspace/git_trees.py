"""Has git compare and merge sets of files, in a repository that lasts for one job.

That repository has none of the user's settings, so any machine gives the same result. Every
function blocks.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from harness.workspace import git
from harness.workspace.protocol import File, Kind

Tree: TypeAlias = Mapping[str, File]
"""Files and links by their paths. Git knows no folders."""
Side: TypeAlias = Literal["ours", "theirs"]

MODES: dict[Kind, bytes] = {"file": b"100644", "executable": b"100755", "link": b"120000"}
_KINDS = {mode: kind for kind, mode in MODES.items()}
_BASE, _OURS, _THEIRS = b"1", b"2", b"3"
_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_DEFAULT_HASH": "sha1",
}
_SETTINGS = (
    f"core.attributesFile={os.devnull}",
    "core.compression=1",
    "core.protectNTFS=false",
    "core.protectHFS=false",
    "core.ignoreCase=false",
    # A tree has only the files that changed, so git would take many a folder for moved.
    "merge.directoryRenames=false",
)
_CONTROL = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


@dataclass(frozen=True, slots=True)
class MergedTree:
    """What git made of two sets of changes."""

    files: dict[str, File]
    conflicts: list[str]
    """The paths that both sides changed in ways that do not go together."""


def patch(old: Tree, new: Tree) -> str:
    """Return the patch with which `git apply` turns one tree into the other, byte for byte.

    A file that is not plain UTF-8 text is in git's binary form, so the patch is safe to print.
    """
    odd = {path for tree in (old, new) for path, file in tree.items() if not _is_plain(file)}
    options = ["--binary"]
    if any(file.kind == "link" for file in old.values()):
        # `git apply` does not see that a link which is renamed makes way for a folder.
        options.append("--no-renames")
    patches = []
    for is_odd, attributes in ((False, "* diff\n"), (True, "* -diff\n")):
        trees = [
            {path: file for path, file in tree.items() if (path in odd) == is_odd}
            for tree in (old, new)
        ]
        patches.append(_diff(trees[0], trees[1], attributes, *options))
    return b"".join(patches).decode(errors="surrogateescape")


def readable_diff(old: Tree, new: Tree) -> str:
    """Return the difference for a person or a model to read. A binary file is only named."""
    return _diff(old, new, "* !diff\n").decode(errors="backslashreplace")


def merge(
    base: Tree, ours: Tree, theirs: Tree, names: tuple[str, str], prefer: Side | None = None
) -> MergedTree:
    """Merge two trees that come from one base, following renames.

    Unless one side is preferred, a conflict loses nothing. Text gets git's markers, with the
    `names` of the sides. Otherwise ours stays, and theirs goes to `PATH~NAME`.
    """
    git.check_can_merge()
    with _scratch("merge files") as repository:
        repository.commit(base, dict(zip(names, (ours, theirs), strict=True)))
        tree, conflicts = repository.merge(*names)
        files = repository.files_of(tree)
        displaced = {}
        for path, stages in conflicts.items():
            if path not in ours and path not in theirs and path not in base:
                displaced[path] = path.rpartition("~")[0]
            elif prefer is None:
                _keep_both(files, path, stages, names[1])
            else:
                _choose(repository, files, path, stages, prefer)
    if prefer is None:
        _return_ours(files, displaced, ours, names)
    else:
        _place_displaced(files, displaced, {"ours": ours, "theirs": theirs}[prefer])
    return MergedTree(files, sorted({displaced.get(path, path) for path in conflicts}))


def _keep_both(files: dict[str, File], path: str, stages: Mapping[bytes, File], name: str) -> None:
    """Put their version beside ours, where git has no way to mark the conflict and kept ours."""
    ours, theirs = stages.get(_OURS), stages.get(_THEIRS)
    if ours and theirs and files.get(path, ours).data == ours.data != theirs.data:
        beside = f"{path}~{name}"
        while beside in files:
            beside += "_"
        files[beside] = theirs


def _choose(
    repository: "_Scratch",
    files: dict[str, File],
    path: str,
    stages: Mapping[bytes, File],
    prefer: Side,
) -> None:
    chosen = stages.get({"ours": _OURS, "theirs": _THEIRS}[prefer])
    if chosen is None:
        files.pop(path, None)
        return
    # Git has merged the executable bit by itself.
    kind = files.get(path, chosen).kind
    files[path] = chosen
    if len(stages) == 3 and all(file.kind != "link" for file in stages.values()):
        text = repository.merge_text(stages, prefer)
        if text is not None:
            files[path] = File(kind, text)


def _return_ours(
    files: dict[str, File], displaced: Mapping[str, str], ours: Tree, names: tuple[str, str]
) -> None:
    """Where git moved our file aside for their folder or link, move theirs aside instead."""
    for aside, path in displaced.items():
        if path in ours and aside.rpartition("~")[2].startswith(names[0]):
            for each in [each for each in files if f"{each}/".startswith(f"{path}/")]:
                files[f"{path}~{names[1]}{each.removeprefix(path)}"] = files.pop(each)
            files[path] = files.pop(aside)


def _place_displaced(files: dict[str, File], displaced: Mapping[str, str], preferred: Tree) -> None:
    """Settle the files that git moved aside for a folder, or for an entry of another kind."""
    for aside, path in displaced.items():
        files.pop(aside, None)
        if path in preferred:
            for inside in [each for each in files if each.startswith(f"{path}/")]:
                del files[inside]
            files[path] = preferred[path]


def _is_plain(file: File) -> bool:
    try:
        return _CONTROL.search(file.data.decode()) is None
    except UnicodeDecodeError:
        return False


def _diff(old: Tree, new: Tree, attributes: str, *options: str) -> bytes:
    if old == new:
        return b""
    with _scratch("compare files", attributes) as repository:
        repository.commit(old, {"new": new})
        return repository.git("diff-tree", "--patch", "--find-renames", *options, "base", "new")


class _Scratch:
    """An empty, bare repository."""

    def __init__(self, folder: Path, task: str) -> None:
        self._folder = folder
        self._task = task
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        self._options = [f"--git-dir={folder}", *settings]

    def git(self, *arguments: str, given: bytes = b"") -> bytes:
        return git.output(self._task, [*self._options, *arguments], given, _ISOLATED)

    def commit(self, base: Tree, branches: Mapping[str, Tree]) -> None:
        """Make the branch `base`, and each of the others on top of it."""
        stream = []
        for name, tree in {"base": base, **branches}.items():
            stream.append(b"commit refs/heads/%s\ncommitter <> 0 +0000\ndata 0\n" % name.encode())
            if name != "base":
                stream.append(b"from refs/heads/base\ndeleteall\n")
            for path, file in tree.items():
                header = MODES[file.kind], _quoted(path), len(file.data)
                stream += b"M %s inline %s\ndata %d\n" % header, file.data, b"\n"
        self.git("fast-import", "--quiet", given=b"".join(stream))

    def merge(self, ours: str, theirs: str) -> tuple[str, dict[str, dict[bytes, File]]]:
        """Return the merged tree, and the versions of each path that has a conflict."""
        arguments = ["merge-tree", "--write-tree", "-z", "--no-messages", ours, theirs]
        done = git.run(self._task, [*self._options, *arguments], b"", _ISOLATED)
        if done.returncode not in (0, 1) or not done.stdout:
            raise git.failure(self._task, done)
        tree, *lines = done.stdout.rstrip(b"\0").split(b"\0")
        rows = list(map(_fields_of, lines))
        contents = self._contents([id for _, id, _, _ in rows])
        conflicts: dict[str, dict[bytes, File]] = defaultdict(dict)
        for (mode, _, stage, path), data in zip(rows, contents, strict=True):
            conflicts[os.fsdecode(path)][stage] = File(_KINDS[mode], data)
        return tree.decode(), conflicts

    def merge_text(self, stages: Mapping[bytes, File], prefer: Side) -> bytes | None:
        """Return a file with both sides' edits, and one side's in conflicts. None means binary."""
        paths = [self._folder / f"stage{stage.decode()}" for stage in (_OURS, _BASE, _THEIRS)]
        for path, stage in zip(paths, (_OURS, _BASE, _THEIRS), strict=True):
            path.write_bytes(stages[stage].data)
        arguments = [*self._options, "merge-file", "--stdout", f"--{prefer}", *map(str, paths)]
        done = git.run(self._task, arguments, b"", _ISOLATED)
        if done.returncode != 0:
            return None
        return done.stdout

    def files_of(self, tree: str) -> dict[str, File]:
        lines = self.git("ls-tree", "-r", "-z", tree).split(b"\0")[:-1]
        rows = list(map(_fields_of, lines))
        contents = self._contents([id for _, _, id, _ in rows])
        return {
            os.fsdecode(path): File(_KINDS[mode], data)
            for (mode, _, _, path), data in zip(rows, contents, strict=True)
        }

    def _contents(self, ids: list[bytes]) -> list[bytes]:
        given = b"".join(id + b"\n" for id in ids)
        batch = self.git("cat-file", "--batch=%(objectsize)", given=given)
        contents, position = [], 0
        for _ in ids:
            start = batch.index(b"\n", position) + 1
            end = start + int(batch[position:start])
            contents.append(batch[start:end])
            position = end + 1
        return contents


@contextmanager
def _scratch(task: str, attributes: str = "* !merge\n") -> Iterator[_Scratch]:
    with tempfile.TemporaryDirectory() as folder:
        repository = _Scratch(Path(folder), task)
        repository.git("init", "--quiet", "--bare", "--template=")
        Path(folder, "info").mkdir(exist_ok=True)
        Path(folder, "info/attributes").write_text(attributes)
        yield repository


def _fields_of(line: bytes) -> list[bytes]:
    """Split a line of a listing by git, which has a few words, a tab and then a path."""
    words, _, path = line.partition(b"\t")
    return [*words.split(), path]


def _quoted(path: str) -> bytes:
    """Return a path as `git fast-import` reads one, whatever is in it."""
    return b'"%s"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
