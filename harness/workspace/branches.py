"""Commits a session's changes to a new branch of the user's repository. Every function blocks.

The repository's work tree, its index and the branch that is checked out stay as they are.
"""

import tempfile
from pathlib import Path

from harness.workspace import git, ignoring
from harness.workspace.git_trees import MODES, Tree
from harness.workspace.paths import folders_above
from harness.workspace.protocol import File

_NOBODY = {
    f"GIT_{role}_{part}": "nobody" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
}


def commit_to_branch(folder: Path, branch: str, message: str, old: Tree, new: Tree) -> None:
    """Commit on top of HEAD what turns `old` into `new` in this folder."""
    git.check_can_merge()
    folder = folder.resolve()
    found = ignoring.work_tree_of(folder)
    if found is None:
        raise git.GitError(f"{folder} is not in a git repository, so it can have no branch.")
    repository = _Repository(found[0], folder)
    ref = repository.ref_of(branch)
    tree = repository.merged_into_head(old, new)
    if repository.id_of(ref) is not None:
        # So a caller that was cut off can repeat the call.
        if repository.id_of(f"{ref}^{{tree}}") == tree:
            return
        raise git.GitError(f"The branch {branch!r} exists already. Choose another name.")
    if tree == repository.id_of("HEAD^{tree}"):
        raise git.GitError("No branch was made, as there is nothing to commit.")
    commit = repository.git("commit-tree", "-p", "HEAD", tree, given=message.encode())
    repository.git("update-ref", ref, commit, "")


class _Repository:
    """The user's repository, and the folder in it that a session's paths are relative to."""

    def __init__(self, top: Path, folder: Path) -> None:
        self._top = top
        self._prefix = folder.relative_to(top)
        self._task = f"commit to {top}"
        self._place = ["-C", str(top), "-c", "core.splitIndex=false", "-c", "index.sparse=false"]
        self._head = self.id_of("HEAD") or ""

    def git(self, *arguments: str, given: bytes = b"", **variables: str) -> str:
        return git.output(self._task, [*self._place, *arguments], given, variables).decode().strip()

    def id_of(self, name: str) -> str | None:
        done = git.run(self._task, [*self._place, "rev-parse", "--quiet", "--verify", name])
        return done.stdout.decode().strip() or None

    def ref_of(self, branch: str) -> str:
        ref = f"refs/heads/{branch}"
        is_odd = "\0" in branch or branch.startswith("-") or branch == "HEAD"
        if is_odd or git.run(self._task, ["check-ref-format", ref]).returncode != 0:
            raise git.GitError(f"Git takes no branch named {branch!r}.")
        return ref

    def merged_into_head(self, old: Tree, new: Tree) -> str:
        """Return the tree of HEAD with the changes, though HEAD may differ from `old`."""
        if not self._head:
            raise git.GitError(f"{self._top} has no commit yet for a branch to start from.")
        paths = sorted({*old, *new})
        self._check_outside_submodules(paths)
        base = self._commit(self._tree_with(paths, old))
        ours = self._commit("HEAD^{tree}", "-p", base)
        theirs = self._commit(self._tree_with(paths, new), "-p", base)
        merge = ["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs]
        done = git.run(self._task, [*self._place, "-c", "merge.directoryRenames=false", *merge])
        if done.returncode not in (0, 1) or not done.stdout:
            raise git.failure(self._task, done)
        tree, *conflicts = git.names_in(done.stdout)
        if done.returncode == 1:
            raise git.GitError(
                f"No branch was made, as the changes conflict with HEAD in {', '.join(conflicts)}. "
                "If the session started from changes of yours, commit those first."
            )
        return tree

    def _check_outside_submodules(self, paths: list[str]) -> None:
        listed = git.output(self._task, [*self._place, "ls-tree", "-r", "-d", "-z", "HEAD"])
        lines = git.names_in(listed)
        submodules = {line.partition("\t")[2] for line in lines if line.startswith("160000")}
        for path in paths:
            if not submodules.isdisjoint(folders_above(self._from_top(path))):
                raise git.GitError(f"{path} is in a submodule, which a commit here cannot change.")

    def _from_top(self, path: str) -> str:
        return (self._prefix / path).as_posix()

    def _commit(self, tree: str, *options: str) -> str:
        return self.git("commit-tree", "--no-gpg-sign", *options, tree, given=b"-", **_NOBODY)

    def _tree_with(self, paths: list[str], files: Tree) -> str:
        """Return HEAD's tree with these files at the paths."""
        lines = [f"0 {'0' * len(self._head)}\t{self._from_top(path)}" for path in paths]
        for path, file in files.items():
            lines.append(
                f"{MODES[file.kind].decode()} {self._blob(path, file)}\t{self._from_top(path)}"
            )
        with tempfile.TemporaryDirectory() as temporary:
            index = {"GIT_INDEX_FILE": f"{temporary}/index"}
            self.git("read-tree", "HEAD", given=b"", **index)
            self.git("update-index", "-z", "--index-info", given=git.as_input(lines), **index)
            return self.git("write-tree", given=b"", **index)

    def _blob(self, path: str, file: File) -> str:
        """Store a file as `git add` would. The attributes and filters are the user's own copies."""
        conversion = f"--path={self._from_top(path)}"
        if file.kind == "link":
            conversion = "--no-filters"
        return self.git("hash-object", "-w", "--stdin", conversion, given=file.data)
