"""find_package(Tenon), and the Debian package."""

import re
from pathlib import Path

import pytest

import tenon
from support import BUILD
from support.installation import run


def configure(prefix, request, status=0):
    """Configures a project in plain C that asks for this version, and writes where the command is to built/cli."""
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user LANGUAGES C)
        find_package(Tenon {request} REQUIRED PATHS "{prefix}" NO_DEFAULT_PATH)
        file(GENERATE OUTPUT cli CONTENT $<TARGET_FILE:Tenon::cli>)""")
    return run("cmake", "-S", ".", "-B", "built", "-G", "Ninja", status=status)


@pytest.mark.parametrize("kind", ["build", "moved_tree"])
def test_the_version_is_checked(kind, request):
    prefix = BUILD if kind == "build" else request.getfixturevalue(kind).prefix
    assert f"version: {tenon.__version__}" in configure(prefix, "99", status=1).stderr
    configure(prefix, tenon.__version__)
    assert Path("built/cli").read_text() == str(prefix / "bin/tenon")


def test_the_package_is_found_through_a_link_as_lib_is_to_usr_lib(moved_tree, tmp_path):
    Path("lib").symlink_to(moved_tree.prefix / "lib")
    configure(tmp_path, "")
    assert Path("built/cli").read_text() == str(moved_tree.command)


def test_the_headers_need_only_each_other_and_the_compilers(moved_tree):
    include = moved_tree.prefix / "include"
    listing = run("g++", "-std=c++20", "-M", "-xc++", f"-I{include}", *include.glob("tenon/*.h*")).stdout
    outside = {Path(word).resolve() for word in listing.split() if word.startswith("/usr/")}
    owners = {line.partition(":")[0] for line in run("dpkg-query", "--search", *outside).stdout.splitlines()}
    assert "libc6-dev" in owners
    assert all(re.fullmatch(r"libc6-dev|linux-libc-dev|lib(stdc\+\+|gcc)-\d+-dev", name) for name in owners), owners


def names_in(relations):
    return set(re.sub(r"\(.*?\)|,", " ", relations).split())


def test_the_deb_depends_on_an_owner_of_each_library_that_it_links(deb_file, deb):
    depends = names_in(run("dpkg-deb", "--field", deb_file, "Depends").stdout)
    assert not any(name.endswith("-dev") for name in depends)
    listing = run("readelf", "--dynamic", deb.command, *deb.prefix.glob("lib/**/*.so")).stdout
    libraries = set(re.findall(r"Shared library: \[(?!libtenon)(.*)\]", listing))
    assert "libc.so.6" in libraries
    for library in libraries:
        owners = re.findall(r"^(\S+): ", run("dpkg-query", "--search", f"*/{library}").stdout, re.MULTILINE)
        assert depends & names_in(run("dpkg-query", "-W", "-f", "${Package} ${Provides} ", *owners).stdout), library
