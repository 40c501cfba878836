"""How the packages' modules may depend on each other."""

import ast
import pkgutil
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[3]
SOURCES = [*ROOT.glob("packages/*/src/*/py.typed"), *ROOT.glob("integration/src/*/py.typed")]
PACKAGES = {marker.parent.name: marker.parent for marker in SOURCES}


def imports(folder):
    """Each name that a module imports from another: the file, the module and the name."""
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((file, node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_folders_import_each_other(package):
    folder, graph = PACKAGES[package], nx.DiGraph()
    for file, module, name in imports(folder):
        top, other, *_ = f"{module}.{name}".split(".")
        own = file.relative_to(folder).parts[0]
        if top == package and own != other and (folder / other).is_dir():
            graph.add_edge(own, other)
    assert graph.edges
    assert list(nx.simple_cycles(graph)) == []


@pytest.mark.parametrize("package", sorted(PACKAGES.keys() - {"core_dimorder"}))
def test_the_other_packages_use_only_the_cores_public_names(package):
    used = {(m, name) for _, m, name in imports(PACKAGES[package]) if m.startswith("core_dimorder")}
    private = {
        f"{module}.{name}"
        for module, name in used
        if name not in getattr(pkgutil.resolve_name(module), "__all__", ())
    }
    assert used
    assert private <= {"core_dimorder.xnnpack"}
