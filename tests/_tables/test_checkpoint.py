"""`save_shards` and `load_shards`."""

import json
import shutil

import numpy as np
import paddle
import pytest
import resuming
from helpers import LOOPBACK, ROOT, bits, close, run_python, tensor
from resuming import SETTINGS, Run, assert_is_after

from paddle_ext import nn


def stage(ranks, name, folder, **options):
    return run_python(resuming.__file__, ranks, name, folder, cwd=folder, timeout=120, **LOOPBACK, **options)


def state_bits(run):
    states = run.layer.state_dict() | (run.optimizer.state_dict() if run.optimizer else {})
    return {key: bits(value) for key, value in states.items()}


@pytest.mark.parametrize("name", SETTINGS)
def test_resuming_is_exact(device, name, tmp_path):
    first = Run(name, False).steps(0, 1)
    first.save(tmp_path)
    fresh, used = Run(name, False).load(tmp_path), Run(name, False).steps(5).load(str(tmp_path))
    assert state_bits(first.steps(2)) == state_bits(fresh.steps(2)) == state_bits(used.steps(2))


@pytest.mark.slow
def test_two_ranks_then_three_then_one(tmp_path):
    stage(2, "begin", tmp_path)
    merged = Run("paddle_adam", False).load_states(tmp_path.glob("*.pdopt"))
    assert_is_after(merged.steps(2), "paddle_adam", 3)
    stage(3, "go_on", tmp_path)
    for name in SETTINGS:
        assert_is_after(Run(name, False).load(tmp_path / name).steps(4), name, 5)
        assert len(list((tmp_path / name).iterdir())) == 2
    assert_is_after(Run("paddle_adam", False).load(tmp_path / "merged").steps(4), "paddle_adam", 5)


@pytest.mark.slow
def test_a_killed_save_leaves_the_last_one(tmp_path):
    stage(2, "die_while_saving", tmp_path, succeeds=False)
    assert len(list(tmp_path.glob("save-*"))) == 2
    assert_is_after(run := Run("adam", False).load(tmp_path), "adam", 1)
    run.save(tmp_path)
    assert len(list(tmp_path.glob("save-*"))) == 1


@pytest.mark.slow
def test_an_optimizers_state_from_the_last_release_loads_on_its_ranks(tmp_path):
    stage(2, "from_the_last_release", tmp_path)
    assert_is_after(Run("paddle_adam", False).load(tmp_path / "trained").steps(4), "paddle_adam", 5)
    assert_is_after(Run("paddle_adam", False).load(tmp_path / "converted").steps(2), "paddle_adam", 3)


@pytest.mark.parametrize("folder", sorted((ROOT / "tests" / "stored").glob("*/shards/*")), ids=lambda path: path.name)
def test_shards_stored_by_each_release_still_open(folder):
    assert_is_after(Run(folder.name, False).load(folder).steps(2), folder.name, 3)


def edit_index(**changes):
    return lambda folder, _: (folder / "shards.json").write_text(
        json.dumps(json.loads((folder / "shards.json").read_text()) | changes)
    )


def from_another_save(folder, file):
    Run("adam", False).steps(0, 1).save(folder / "other")
    shutil.copy(next((folder / "other").glob(f"*/{file.name}")), file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _, file: file.unlink(), "table-4-row-0.safetensors is missing"),
        (lambda _, file: file.write_bytes(file.read_bytes()[:-1]), "table-4-row-0.safetensors is missing or damaged"),
        (from_another_save, "table-4-row-0.safetensors is not the file"),
        (lambda folder, _: (folder / "shards.json").unlink(), "shards.json is missing"),
        (lambda folder, _: (folder / "shards.json").write_text("[1]"), "shards.json .* no index"),
        (edit_index(format=2), "shards.json has format 2"),
        (edit_index(tables=[[9, 3]]), r"shards.json is for the tables \[\(9, 3\)\]"),
        (edit_index(files=[]), "shards.json does not list all the rows of table 0"),
        (edit_index(files=[{"file": "table-0-row-0.safetensors", "table": 0, "rows": [0, 18, 2]}]), "wrong table or"),
        (lambda folder, _: Run("rowwise", False).save(folder), "has no 'first_moments'"),
    ],
)
def test_a_missing_or_foreign_file_changes_nothing(damage, message, tmp_path):
    Run("adam", False).steps(0).save(tmp_path)
    damage(tmp_path, next(tmp_path.glob("*/table-4-*")))
    before = state_bits(run := Run("adam", False).steps(3))
    with pytest.raises(ValueError, match=f"load_shards: .*{message}"):
        run.load(tmp_path)
    assert state_bits(run) == before


def test_a_save_leaves_other_files_alone_and_comes_in_small_ones(tmp_path):
    (tmp_path / "save-mine").mkdir()
    layer, other = (nn.EmbeddingBagCollection([(100_000, 8)], optimizer="rowwise_adagrad") for _ in range(2))
    layer.save_shards(tmp_path)
    other.to(dtype="float64").load_shards(tmp_path)
    close(other.weights[0], layer.weights[0], 0)
    sizes = [path.stat().st_size for path in tmp_path.glob("*/*.safetensors")]
    assert (tmp_path / "save-mine").is_dir() and len(sizes) == 4 and max(sizes) < 1.01 * 2**20


def test_the_rest_of_an_optimizers_state_survives(tmp_path):
    def build():
        model = paddle.nn.Sequential(nn.EmbeddingBagCollection([(5, 2)]), paddle.nn.Linear(2, 1))
        inner = paddle.optimizer.Adam(0.1, parameters=model.parameters())
        return model, inner, paddle.incubate.LookAhead(inner)

    with paddle.utils.unique_name.guard():
        model, inner, outer = build()
        model(tensor([[1], [3]])).sum().backward()
        outer.step()
        model[0].save_shards(tmp_path, outer)
    expected = {key: value.numpy() for key, value in inner.state_dict().items()}
    with paddle.utils.unique_name.guard():
        model, inner, outer = build()
        inner.set_state_dict({key: tensor(value) for key, value in expected.items() if key.startswith("linear")})
        model[0].load_shards(tmp_path, outer)
    np.testing.assert_equal({key: value.numpy() for key, value in inner.state_dict().items()}, expected)


def test_bad_arguments():
    layer = nn.EmbeddingBagCollection([(5, 2)])
    with pytest.raises(TypeError, match="save_shards: folder must be a path, got 3"):
        layer.save_shards(3)
    with pytest.raises(TypeError, match="load_shards: optimizer must be one of Paddle's, got str"):
        layer.load_shards("nowhere", "adam")
    for shard, message in (("row", "shard must be .*'row'"), (["rows"] * 2, "shard .* 1"), ([True], r"shard\[0\]")):
        with pytest.raises((ValueError, TypeError), match=message):
            nn.EmbeddingBagCollection([(5, 2)], shard=shard)
