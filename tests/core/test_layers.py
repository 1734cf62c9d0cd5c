"""The parts depend one way, as docs/architecture.md shows them."""

import graphlib
import re
from collections import defaultdict

from support import ROOT

PARTS = ("core", "frontend", "plugins", "sdk")


def includes(*tops):
    """Each source file under those folders, with the path of each header that it names."""
    for top in tops:
        for file in sorted((ROOT / top).rglob("*")):
            if file.suffix in (".cpp", ".hpp", ".c", ".h"):
                for header in re.findall(r'^\s*#\s*include [<"](.+)[">]', file.read_text(), re.MULTILINE):
                    yield file.relative_to(ROOT), header


def part_of(header):
    """The part that holds a header, and whether it is public; None for a library's, or one beside its user."""
    for part in PARTS:
        if (ROOT / part / "include" / header).is_file():
            return part, True
    first = header.lstrip("./").partition("/")[0]
    return (first, False) if first in PARTS else None


def test_the_cores_folders_form_no_cycle():
    uses = defaultdict(set)
    for file, header in includes("core"):
        if header.startswith("core/") and (other := header.split("/")[1]) != file.parts[1]:
            uses[file.parts[1]].add(other)
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("graph") < order.index("run") < order.index("train")


def test_each_part_sees_only_the_public_headers_of_those_below():
    below = {"sdk": [], "plugins": ["sdk"], "core": ["sdk"], "frontend": ["core", "sdk"]}
    below["examples"] = ["frontend", "core", "sdk"]
    wrong = []
    for file, header in includes(*below):
        own, found = file.parts[0], part_of(header)
        if found and found[0] != own and not (found[0] in below[own] and found[1]):
            wrong.append(f"{file}: {header}")
    assert wrong == []


def test_public_headers_include_no_private_one():
    public = [(file, part_of(header)) for file, header in includes(*(f"{part}/include" for part in PARTS))]
    assert public and [file for file, found in public if found and not found[1]] == []
