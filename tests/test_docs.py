"""Every public name has an example, and every example and snippet runs."""

import doctest
import inspect
import re
import runpy

import numpy as np
import paddle
import pytest
from helpers import ROOT, close, tensor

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


@pytest.mark.parametrize("exported", [False, True])
def test_the_manuals_stack_serves_unequal_streams(exported, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "row_conv.md").read_text(), re.S | re.M)
    (tmp_path / "page.py").write_text("\n".join(snippets))
    page = runpy.run_path(str(tmp_path / "page.py"))
    stack, delay, ends = page["stack"], sum(page["FUTURES"]), np.array([2, 19, 3, 11])
    for value in stack.parameters():
        value.set_value(rng.standard_normal(value.shape).astype("float32"))
    paddle.jit.save(stack, "stack", page["specs"])
    config = paddle.inference.Config("stack.json", "stack.pdiparams")
    config.disable_onednn()
    config.disable_glog_info()
    engine = paddle.inference.create_predictor(config)
    frames, starts, outs = rng.standard_normal((4, 40, 64)).astype("float32"), np.zeros(4, "int64"), [[] for _ in ends]
    histories = [paddle.zeros([4, 1 + future, 64]) for future in page["FUTURES"]]
    while (left := ends + delay - starts).any():
        lengths, chunk = np.minimum(rng.integers(0, 5, 4), left), [own[at : at + 4] for own, at in zip(frames, starts)]
        known = np.where(starts + lengths > ends, ends, 2**40)
        inputs = [tensor(each) for each in (np.stack(chunk), lengths, starts, known)]
        out, *histories = (
            engine.run(inputs + histories) if exported else paddle.utils.flatten(stack(*inputs, histories))
        )
        outs = [own + rows[:length] for own, rows, length in zip(outs, out.tolist(), lengths)]
        starts += lengths
    for own, whole, end in zip(outs, frames, ends):
        close(own[delay:], stack.whole(tensor(whole[None, :end]))[0], 0)
