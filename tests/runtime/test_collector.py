import gc
import sys
import weakref

import pytest

from k3mega.cli.main import main
from k3mega.runtime.collector import importing_libraries
from tests.support.program import in_a_process


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("is_ours", [False, True])
def test_what_exists_before_the_imports_is_still_collected_only_in_a_users_program(is_ours):
    def program():
        arguments = ["train", "--cfg", "job"]
        sys.argv[1:] = arguments
        main(None if is_ours else arguments)
        earlier = Cycle()
        with importing_libraries():
            assert not gc.isenabled()
        references = weakref.ref(earlier), weakref.ref(Cycle())
        del earlier
        assert gc.isenabled() and gc.collect()
        assert [each() is not None for each in references] == [is_ours, False]

    in_a_process(program)
