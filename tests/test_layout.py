"""The shape of the package. lint-imports checks the layers; this checks what it cannot."""

import graphlib

import grimp

from tests import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("minivllm", cache_dir=None)  # imports for types count too
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_each_folder_of_tests_mirrors_one_of_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/__init__.py")}
    assert {str(f) for f in folders if not (ROOT / "minivllm" / f).is_dir()} == {"install"}
