"""Checks the source layout, and that the docs' links and reference tables match the product."""

import collections
import re

import pytest
from conftest import ROOT, run_checked, run_program

import attnd

KERNEL_INTERFACE = {"common", "kernels/core", "kernels/numerics"}
KERNEL_PLANNING = KERNEL_INTERFACE | {"kernels/plan"}
CACHE = KERNEL_INTERFACE | {"server/cache"}
OFFLOAD = CACHE | {"proto/api", "server/offload"}
SCHEDULER = OFFLOAD | {"kernels/plan", "server/scheduler"}
ENGINE = SCHEDULER | {"server/engine"}
# Maps each directory to the directories that its files may include, besides itself.
ALLOWED_INCLUDES = {
    "common": set(),
    "kernels": {"common"},
    "kernels/core": KERNEL_INTERFACE,
    "kernels/numerics": KERNEL_INTERFACE,
    "kernels/reference": KERNEL_INTERFACE,
    "kernels/plan": KERNEL_INTERFACE,
    "kernels/cpu": KERNEL_PLANNING,
    "kernels/gpu": KERNEL_PLANNING,
    "kernels/vulkan": KERNEL_PLANNING | {"kernels/gpu"},
    "proto": KERNEL_INTERFACE,
    "proto/api": KERNEL_INTERFACE,
    "server": {"common", "kernels", "proto"},
    "server/cache": CACHE,
    "server/offload": OFFLOAD,
    "server/scheduler": SCHEDULER,
    "server/engine": ENGINE,
    "server/metrics": ENGINE,
    "server/transport": ENGINE | {"proto", "server/metrics"},
    "client": {"common", "kernels", "proto"},
    "client/cpp": KERNEL_INTERFACE | {"proto"},
    "embedded": KERNEL_INTERFACE | {"client/cpp", "proto/api", "server"},
}
SOURCE_DIRECTORIES = [
    "benchmarks",
    "client",
    "common",
    "docs",
    "embedded",
    "kernels",
    "proto",
    "server",
    "tests",
    "tools",
]
MAX_FILES_PER_DIRECTORY = 22

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_page(page):
    return (ROOT / "docs" / page).read_text()


def read_first_column(page, heading):
    """Returns the text of the first column of the tables in one section of a page."""
    section = read_page(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE))


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("directory", ALLOWED_INCLUDES)
def test_includes_follow_layer_order(directory):
    allowed_prefixes = tuple(f"{name}/" for name in ALLOWED_INCLUDES[directory] | {directory})
    suffixes = (".cc", ".h", ".comp", ".glsl")
    sources = [path for path in (ROOT / directory).rglob("*") if path.suffix in suffixes]
    assert sources
    violations = [
        f"{path.relative_to(ROOT)} includes {header}"
        for path in sources
        for header in re.findall(r'#include "(.+)"', path.read_text())
        if (ROOT / header).exists() and not header.startswith(allowed_prefixes)
    ]
    assert violations == []


def test_source_directories_have_few_files():
    file_counts = collections.Counter(
        path.parent
        for directory in SOURCE_DIRECTORIES
        for path in (ROOT / directory).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    )
    assert [path for path, count in file_counts.items() if count > MAX_FILES_PER_DIRECTORY] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_is_listed_and_its_links_resolve(page):
    assert page == README or f"({page.relative_to(ROOT)})" in README.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_source_paths_in_docs_exist():
    pattern = rf"`((?:{'|'.join(SOURCE_DIRECTORIES)}|deploy|examples)/[\w./-]+)`"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("program", "heading"), [("attnd", "Server flags"), ("attnctl", "attnctl flags")]
)
def test_flag_table_matches_help(program, heading):
    documented_flags = re.findall(r"`--(\w+)`", read_first_column("reference/flags.md", heading))
    flags = re.findall(r"^ +--(\w+) \(", run_program(program, "--help").stdout, re.MULTILINE)
    assert sorted(documented_flags) == sorted(flags) != []


def test_metric_table_matches_server(start_server, tmp_path):
    # Some metrics exist only for a model, or for a tenant with a quota.
    (tmp_path / "tokens").write_text("chat 0123456789abcdef 1GiB")
    preset = ROOT / "deploy" / "models" / "llama-3-8b.json"
    server = start_server(f"--tokens={tmp_path}/tokens", f"--models={preset}")
    documented_names = re.findall(r"`(attnd_\w+)`", read_page("operations/monitoring.md"))
    matches = (re.match(r"attnd_\w+", series) for series in server.get_metrics())
    names = {re.sub(r"_(bucket|sum|count)$", "", match[0]) for match in matches if match}
    assert set(documented_names) == names


def test_reason_table_matches_proto():
    documented_reasons = re.findall(r"`(\w+)`", read_first_column("reference/errors.md", "Reasons"))
    proto = (ROOT / "proto" / "attnd" / "v1" / "attnd.proto").read_text()
    assert sorted(documented_reasons) == sorted(re.findall(r"REASON_(\w+) = [1-9]", proto)) != []


@pytest.mark.parametrize(
    "class_name", ["Client", "Cluster", "Model", "Sequence", "BlockPool", "BatchPlan", "Pending"]
)
def test_python_reference_lists_every_member(class_name):
    first_column = read_first_column("reference/python.md", class_name)
    members = {name for name in vars(getattr(attnd, class_name)) if not name.startswith("_")}
    assert members - set(re.findall(r"`(\w+)", first_column)) == set()


def test_documented_tasks_match_run_script():
    tasks = re.findall(r"^  ([a-z-]+) ", run_checked(ROOT / "run", "--help"), re.MULTILINE)
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"\./run ([a-z-]+)", text)) == set(tasks)
