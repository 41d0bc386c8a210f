"""Every public name has an example, and every example and snippet runs."""

import doctest
import inspect
import re

import numpy as np
import paddle
import pytest
from helpers import ROOT

import paddle_ext

MODULES = [paddle_ext, paddle_ext.nn, paddle_ext.nn.functional, paddle_ext.testing]
MODULES += [paddle_ext.sparse, paddle_ext.sparse.nn, paddle_ext.sparse.nn.functional]
PUBLIC = {
    name: getattr(module, name) for module in MODULES for name in module.__all__ if callable(getattr(module, name))
}
PUBLIC |= {
    f"{name}.{method}": getattr(owner, method)
    for name, owner in PUBLIC.items()
    if inspect.isclass(owner)
    for method in vars(owner)
    if method[0] != "_" and method not in ("forward", "extra_repr", "attrs")
}
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name):
    names = {"paddle": paddle, "paddle_ext": paddle_ext, "np": np}
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    )
    assert attempted and not failed


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_nothing_else_is_public(module):
    assert {name for name in vars(module) if name[0] != "_"} <= set(module.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    script = tmp_path / "snippets.py"  # A file, because to_static reads the source.
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), "utf-8")
    try:
        exec(compile(script.read_bytes(), script, "exec"), {"__name__": "snippets"})
    finally:
        paddle_ext.unpatch()
        paddle_ext.patch()
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w/.-]+)(?:#[\w-]+)?\)", text))
