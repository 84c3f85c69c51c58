"""Check that the manual's flags, names, paths and links exist, and that it omits none."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import typer
from support.manual import (
    PAGES,
    README,
    ROOT,
    find_inline_tokens,
    get_anchors,
    get_page_id,
    iter_code_blocks,
)

import yeasayer
from yeasayer.cli import build_app

PROGRAM = typer.main.get_command(build_app())
FLAG_PATTERN = r"(?<![\w-])--[a-z][\w-]*"
# Flags of other programs, by the name of the only page that may mention them.
EXTERNAL_FLAGS = {
    "development.md": {"--strict"},
    "cluster.md": {"--head"},
    "logs.md": {"--log_samples", "--no-log-samples", "--logprobs", "--to"},
    "servers.md": {
        "--max-logprobs",
        "--no-cache-prompt",
        "--parallel",
        "--trust-request-chat-template",
    },
    "steer.md": {"--use_center_of_mass"},
}
# A relative path with a directory, or a directory with a trailing slash.
PATH_PATTERN = r"(?<!\S)(?:[\w.-]+/)+(?:[\w-]+\.(?:py|toml|md|html|css))?(?!\S)"
PATH_ROOTS = (ROOT, ROOT / "src" / "yeasayer")
# Directories that yeasayer creates at run time.
OUTPUT_DIRECTORIES = ("runs/", "readings/", "prepared/", "history/", "MODEL/")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=get_page_id)


def get_command_flags(command):
    names = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
    return {name for name in names if name.startswith("--")} | {"--help"}


FLAGS_BY_COMMAND = {name: get_command_flags(command) for name, command in PROGRAM.commands.items()}
ALL_FLAGS = get_command_flags(PROGRAM).union(*FLAGS_BY_COMMAND.values())


def find_flags(text):
    return set(re.findall(FLAG_PATTERN, text))


def find_script_flags(page):
    """Return the flags of the repository's scripts that `page` runs as `python -m NAME`."""
    flags = set()
    for module in re.findall(r"python -m ([\w.]+)", page.read_text("utf-8")):
        path = ROOT / module.replace(".", "/")
        for script in (path.with_suffix(".py"), path / "__main__.py"):
            with suppress(FileNotFoundError):
                flags |= find_flags(script.read_text("utf-8"))
    return flags


def find_stale_paths(page):
    """Return the paths and `python -m` modules in the inline code of `page` that do not exist."""
    code = " ".join(token.content for token in find_inline_tokens(page, "code_inline"))
    paths = re.findall(PATH_PATTERN, code)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", code)]
    return [
        path
        for path in paths
        if not path.startswith(OUTPUT_DIRECTORIES)
        and not any((root / path).exists() for root in PATH_ROOTS)
    ]


@parametrize_pages
def test_page_mentions_only_existing_flags(page):
    known_flags = ALL_FLAGS | EXTERNAL_FLAGS.get(page.name, set()) | find_script_flags(page)
    for token in find_inline_tokens(page, "code_inline", "text"):
        command = re.match(r"(?:yeasayer )?(\w+) ", token.content)
        command_flags = FLAGS_BY_COMMAND.get(command[1]) if command else None
        assert find_flags(token.content) <= (command_flags or known_flags), token.content


@parametrize_pages
def test_page_mentions_only_existing_commands_and_functions(page):
    for code in (token.content for token in find_inline_tokens(page, "code_inline")):
        if command := re.match(r"yeasayer (\w+)", code):
            assert command[1] in FLAGS_BY_COMMAND, code
        if (name := re.match(r"yeasayer\.(\w+)", code)) and name[1] != "json":
            assert hasattr(yeasayer, name[1]), code


@parametrize_pages
def test_page_mentions_only_existing_paths(page):
    assert find_stale_paths(page) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("removed_package/module.py", ["removed_package/module.py"]),
        ("core/removed_module.py", ["core/removed_module.py"]),
        ("src/yeasayer/removed_package/", ["src/yeasayer/removed_package/"]),
        ("pytest tests/removed/test_module.py -s", ["tests/removed/test_module.py"]),
        ("python -m benchmarks.removed", ["benchmarks/removed.py"]),
        ("core/errors.py", []),
        ("tests/docs/", []),
        ("history/1/", []),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", []),
    ],
)
def test_find_stale_paths_returns_only_missing_paths(tmp_path, code, expected):
    page = tmp_path / "page.md"
    page.write_text(f"See `{code}`.")
    assert find_stale_paths(page) == expected


@parametrize_pages
def test_page_links_resolve(page):
    for token in find_inline_tokens(page, "link_open", "image"):
        link = urlsplit(token.attrs.get("href") or token.attrs["src"])
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in get_anchors(target), link.geturl()


def test_readme_links_to_every_page():
    links = find_inline_tokens(README, "link_open")
    linked_pages = {ROOT / urlsplit(token.attrs["href"]).path for token in links}
    assert set(PAGES) - {README} <= linked_pages


def test_manual_mentions_every_flag():
    documented_flags = find_flags(" ".join(page.read_text("utf-8") for page in PAGES))
    assert documented_flags >= ALL_FLAGS


def test_python_api_page_mentions_every_public_name():
    tokens = find_inline_tokens(ROOT / "docs" / "reference" / "python-api.md", "code_inline")
    documented_names = {token.content.partition("(")[0] for token in tokens}
    assert set(yeasayer.__all__) <= documented_names


@pytest.mark.parametrize("name", FLAGS_BY_COMMAND)
def test_command_has_example_and_option_help(name):
    blocks = [block for page in PAGES for block in iter_code_blocks(page)]
    scripts = [text for _, language, text in blocks if language == "sh"]
    assert any(re.search(rf"^yeasayer {name}\b", text, re.MULTILINE) for text in scripts)
    visible_options = [option for option in PROGRAM.commands[name].params if not option.hidden]
    assert [option.name for option in visible_options if not option.help] == []


def test_source_mentions_only_existing_flags():
    external_flags = set().union(*EXTERNAL_FLAGS.values())
    for source in (ROOT / "src").rglob("*.py"):
        assert find_flags(source.read_text("utf-8")) <= ALL_FLAGS | external_flags, source
