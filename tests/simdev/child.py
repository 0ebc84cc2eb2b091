"""Running a test's body in a child process that has the simulated device."""

import functools

from tests import simdev
from tests.isolation import isolated
from tests.simdev import device as sim
from tests.simdev import rigs


def on_simulated_device(test):
    """The body starts unguarded. Its parameters must be picklable."""

    @simdev.needed
    @functools.wraps(test)
    def run(**parameters):
        if sim.state is not None:  # this is the child, which finds the test by its name
            return test(**parameters)
        simdev.build()
        ending = isolated(functools.partial(run, **parameters), around=functools.partial(rigs.using, "sim"))
        assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
        return None

    return run
