"""Tests the manual's links and Python blocks, and the programs in examples/."""

import gc
import re
import runpy

import jax
import pytest

from tests.helpers.runs import PROJECT_ROOT

README = PROJECT_ROOT / "README.md"
PAGES = [README, *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r'(?:\]\(|src=")(?!https?:)([^)#"]+)')


@pytest.fixture
def release_programs():
    """Frees compiled programs after a test: the tests of this module share none."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve_and_readme_lists_page(page):
    for target in RELATIVE_LINK.findall(page.read_text()):
        assert (page.parent / target).exists(), target
    assert page == README or f"docs/{page.name}" in README.read_text()


@pytest.mark.usefixtures("release_programs")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_page_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in PYTHON_BLOCK.findall(page.read_text()):
        exec(block, namespace)


@pytest.fixture
def train_ppo(monkeypatch, release_programs):
    # Removes the example's patch of JAX on teardown.
    monkeypatch.setitem(vars(jax), "device_put_replicated", None)
    return runpy.run_path(str(PROJECT_ROOT / "examples/brax_ppo.py"))["train_ppo"]


def test_brax_ppo_example_trains(train_ppo):
    scores = train_ppo(timestep_count=1)  # One training step between evaluations.
    assert len(set(scores)) == 4
    assert all(100 < score <= 1000 for score in scores)


@pytest.mark.slow
@pytest.mark.optimized
def test_brax_ppo_example_learns(train_ppo):
    scores = train_ppo()
    assert max(scores) > 2 * scores[0]


@pytest.mark.optimized
def test_model_free_example_learns_with_categorical_policy():
    example = runpy.run_path(str(PROJECT_ROOT / "examples/model_free.py"))
    train_actor = jax.jit(example["train_actor"], static_argnums=0)
    scores = train_actor(example["ACTORS"]["categorical"], jax.random.key(0))
    assert scores[-1] > 600
