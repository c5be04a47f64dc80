"""What the workers and the test need to know of one kind of job."""

from contextlib import nullcontext


class Kind:
    """One way to use a feature, with the checks on what came of it."""

    only_on = ()
    """The backends that can do it, if not all can."""

    def runs_on(self, backend):
        return not self.only_on or backend in self.only_on

    # In each worker

    def definitions(self):
        """Return what the worker serves. This may also put the job's points into the library."""
        return []

    def runtime_options(self):
        return {}

    def routes(self, runtime):
        return []

    # In the test's process

    def surroundings(self, folder):
        """Return a context that outlasts the workers, and that yields variables for them."""
        return nullcontext({})

    async def prepare(self, client):
        """Get ready, ahead of the first wave."""

    async def do(self, client, job):
        """Do one job, whatever the faults. Return its outcome, which is a dict with a `result`."""
        raise NotImplementedError

    async def read_back(self, client, job):
        """Return more of the outcome, once the last fault is over."""
        return {}

    def judge(self, job, effects, outcome):
        """Return whether the job breaks each check, given the effects that name it."""
        raise NotImplementedError
