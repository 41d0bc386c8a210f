import pytest
from helpers import LOOPBACK, ROOT, run_python


@pytest.mark.parametrize(("ranks", "back_end"), [(2, "native"), (3, "native"), (2, "composed")])
@pytest.mark.slow
def test_ranks_match_a_single_process(ranks, back_end, tmp_path):
    done = run_python(
        ROOT / "tests" / "several_ranks.py", ranks, cwd=tmp_path, timeout=300, PADDLE_EXT_BACKEND=back_end, **LOOPBACK
    )
    assert done.stdout.count(" passed") == 10 * ranks
