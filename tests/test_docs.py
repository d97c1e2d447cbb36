"""What can be checked of the docs in seconds. scripts/check_docs.py runs their examples."""

import ast
import json
import re
import tomllib
from urllib.parse import unquote

import pytest

from scripts.check_docs import RULES, is_runnable, rule_for
from scripts.doc_examples import CHECKOUT, PAGES, check_flags, examples, tokens
from scripts.update_reference import GENERATED
from torchtitan_like import load_config
from torchtitan_like.tools.sweep.checks import parse_space
from torchtitan_like.tools.sweep.settings import load_sweep

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """The headings' ids, as GitHub makes them."""
    parsed = tokens(page)
    headings = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", GENERATED)
def test_the_generated_tables_are_current(name):
    is_current = (CHECKOUT / "docs" / name).read_text(encoding="utf-8").endswith(GENERATED[name]())
    assert is_current, "run: python scripts/update_reference.py"


@every_page
def test_links_resolve(page):
    children = [child for token in tokens(page) for child in token.children or ()]
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children)):
        if "://" not in link:
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_pages_that_the_source_names_exist():
    folders = ("torchtitan_like", "models", "experiments", "examples", "train_configs", "scripts")
    files = [
        path for folder in folders for end in ("py", "toml", "sh") for path in CHECKOUT.glob(f"{folder}/**/*.{end}")
    ]
    named = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8"))}
    assert named and [name for name in named if not (CHECKOUT / name).exists()] == []


@every_page
def test_commands_have_valid_flags_and_are_run_or_left_out_for_a_reason(page):
    for example in examples(page):
        if example.language in ("sh", "inline"):
            check_flags(example.text)
        else:  # In a block of another language, a command would escape the script.
            assert not re.search(r"(?m)^(\$ )?(\w+=\S+ )*(torchtitan-like|\./run_train|torchrun) ", example.text), (
                example
            )


def test_the_tutorial_runs_as_typed_once_installed():
    steps = [example for example in examples(CHECKOUT / "docs/tutorial.md") if is_runnable(example)]
    assert [step for step in steps if rule_for(step).add or rule_for(step).left_out] == steps[:2] != steps


def test_every_rule_of_the_script_has_an_example():
    used = {rule_for(example) for page in PAGES for example in examples(page) if is_runnable(example)}
    assert [rule.pattern for rule in RULES if rule not in used and not rule.left_out] == []


@pytest.mark.parametrize(
    "command",
    [
        "torchtitan-like trian",
        "torchtitan-like export RUN OUT --dtpye bfloat16",
        "NGPU=2 ./run_train.sh --training.stepz 5 2>&1 | tee log",
        "python scripts/absent.py",
        "pip install '.[swep]'",
    ],
)
def test_a_wrong_command_would_be_noticed(command):
    with pytest.raises(ValueError):
        check_flags(command)


@every_page
def test_snippets_load(page, tmp_path):
    for example in examples(page):
        if example.language == "python":
            ast.parse(example.text)
        elif example.language == "json":
            for text in example.text.splitlines() if example.text.startswith('{"') else [example.text]:
                json.loads(text)
        elif example.language == "toml":
            path, tables = tmp_path / (example.file or "snippet.toml").replace("/", "_"), tomllib.loads(example.text)
            path.write_text(example.text, encoding="utf-8")
            if "space" in tables or "arms" in tables:
                parse_space(load_sweep(str(path)))
            elif "project" not in tables:
                load_config(path)
