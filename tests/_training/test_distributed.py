import pytest
import several_ranks
import sharded_ranks
from helpers import LOOPBACK, run_python


@pytest.mark.parametrize("script", [several_ranks, sharded_ranks], ids=lambda script: script.__name__)
@pytest.mark.parametrize(("ranks", "back_end"), [(2, "native"), (3, "native"), (2, "composed")])
@pytest.mark.slow
def test_ranks_match_a_single_process(script, ranks, back_end, tmp_path):
    done = run_python(script.__file__, ranks, cwd=tmp_path, timeout=300, PADDLE_EXT_BACKEND=back_end, **LOOPBACK)
    assert done.stdout.count(" passed") == len(script.CHECKS) * ranks
