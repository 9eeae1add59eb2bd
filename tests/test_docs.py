"""The manual's links, and the names that it uses, against the files and the code."""

import re
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from ithaca.engine.config.reference import all_keys
from ithaca.tools.cli import app

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def inline(page):
    return [child for block in blocks(page) for child in block.children or []]


def links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline(page)]
    return [target for target in targets if target and "://" not in target]


def code(page):
    return [token.content for token in inline(page) if token.type == "code_inline"]


def anchors(page):
    """Returns the anchors that GitHub gives the headings."""
    tokens = blocks(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_files_that_the_manual_names_exist():
    named = {text for page in MANUAL for text in code(page)}
    paths = [
        text for text in named if re.fullmatch(r"(parallel_state|models|engine|tools|tests|examples)/[\w./-]+", text)
    ]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    folders = "parallel_state", "models", "engine", "tools", "benchmarks", "examples", "slurm", "configs"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml", "")]
    texts = [path.read_text("utf-8") for path in files if path.is_file()]
    pages = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


def test_the_keys_that_the_manual_names_exist():
    keys = {key for key, _ in all_keys()}
    sections = {key.partition(".")[0] for key in keys} - {"loss", "run"}  # Plugins and `Run` have those names too.
    dotted = (re.fullmatch(r"([a-z]+\.[a-z_0-9.]+)([=:].*)?", text) for page in MANUAL for text in code(page))
    named = {match[1] for match in dotted if match and match[1].partition(".")[0] in sections}
    others = {"model.layers.3.self_attn.q_proj.weight", "optimizer.params", "parallel.groups.dp.size"}
    assert len(named) > 50 and named - keys - others == set()


def test_the_readme_lists_every_page_command_and_family():
    assert {f"docs/{page.name}" for page in MANUAL[1:]} <= {link.partition("#")[0] for link in links(README)}
    commands = set(typer.main.get_command(app).commands) - {"keep"}  # Only batch scripts call it.
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "models/families").glob("*.py"))
    families = set(re.findall(r'@register\("(\w+)"\)', sources))
    assert "llama" in families and (commands | families) - set(code(README)) == set()
