"""The layout's rules, and the ops' schemas, which users' exported models depend on."""

import ast
import json
import re

import pytest
from helpers import ROOT

from paddle_ext._ops import kernels

PACKAGE = ROOT / "paddle_ext"
MODULES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
OPS = sorted(path.parent.name for path in (ROOT / "custom_ops").glob("*/op.cc") if path.parent.name != "bridge")
PUBLIC_MODULES = {
    "paddle",
    "paddle.distributed",
    "paddle.nn",
    "paddle.nn.functional",
    "paddle.optimizer.lr",
    "paddle.sparse.nn",
    "paddle.utils.cpp_extension",
}


RELEASES = sorted(path.parent for path in (ROOT / "tests" / "stored").glob("*/schemas.json"))
STORED_OPS = {
    name
    for model in (ROOT / "tests" / "stored").rglob("*.json")
    for name in re.findall(r'\d\.(paddle_ext_\w+)"', model.read_text())
}


def forward_op(name):
    return re.sub("(_grad)+$", "", name)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_op_that_a_model_can_hold_keeps_its_schema(release, device):
    released = json.loads((release / "schemas.json").read_text())
    held = {name: schema for name, schema in released.items() if forward_op(name) in STORED_OPS}
    assert len(held) >= 14 and {name: kernels.library.schemas.get(name) for name in held} == held


def test_every_registered_op_is_called_or_stored(device):
    strings = {node.value for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    unstored = set(map(forward_op, kernels.library.schemas)) - STORED_OPS
    assert {name.removeprefix("paddle_ext_") for name in unstored} <= strings


def imports(tree):
    """Dotted names, each with what is imported from it. A relative one starts with its dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (("." * node.level + (node.module or ""), alias.name) for alias in node.names)


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        if isinstance(node, ast.ClassDef):
            yield from (line.targets[0].id for line in node.body if isinstance(line, ast.Assign))


def test_private_paddle_names_and_version_branches_stay_where_they_belong():
    others = {
        name: tree
        for name, tree in MODULES.items()
        if not name.startswith(("_paddle/", "_training/", "_tables/parameter"))
    }
    ours = {"_replace", "_asdict", "_getframe"}.union(*map(defined_names, others.values()))
    for name, tree in others.items():
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert {attribute for attribute in attributes if re.match("_[^_]", attribute)} <= ours, name
        assert {module for module, _ in imports(tree) if module.split(".")[0] == "paddle"} <= PUBLIC_MODULES, name
        assert not re.search(r"\bPADDLE_VERSION\b|paddle\.base\.", ast.unparse(tree)), name


def test_only_an_op_knows_its_back_ends():
    for name, tree in MODULES.items():
        if not name.startswith("_ops/"):
            assert not re.search(r"kernels\.(call|can_run)\b|\btwin\.\w|_twin\(", ast.unparse(tree)), name
            assert not [module for module, item in imports(tree) if "twin" in module + item], name


@pytest.mark.parametrize("op", OPS)
def test_an_op_has_one_name_and_stands_alone(op):
    """A fusion has no kernels of its own, and is made of the others."""
    others = set(OPS) - {op} if (ROOT / "custom_ops" / op / "cpu.cc").exists() else set()
    trees = [tree for name, tree in MODULES.items() if re.match(rf"_ops/{op}[./]", name)]
    assert trees
    for tree in trees:
        assert others.isdisjoint(part for module, item in imports(tree) for part in [*module.split("."), item])
    for source in (ROOT / "custom_ops" / op).iterdir():
        assert others.isdisjoint(re.findall(r'#include "(\w+)/', source.read_text())), source


def test_checks_raise_our_own_errors():
    """OpTest is the exception: its errors are those of a test, and of no op."""
    for name, tree in MODULES.items():
        if not name.startswith("testing/"):
            assert not re.search(r"raise (Value|Type|Index|Memory)Error", ast.unparse(tree)), name
